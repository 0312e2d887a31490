"""Takes each safeguard out in turn, in a copy of the checkout, and shows that a test then fails.

usage: python tests/mutants.py [WORD...]     With words, only the safeguards whose names contain one.
"""

# ruff: noqa: E501
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "target/mutants"
STREAM, SHELL, CUDA = "pools/src/stream/", "pools/src/shell/", "providers/src/cuda/"
DOMAIN = STREAM + "domain/"

# The test binary, then each safeguard's name, its file, its text, and what stands there without it.
MUTANTS = {
    "order": [
        ("a sleep waits for all work", SHELL + "sleep.rs", "self.streams().map_or(Ok(true), |streams| self.wait_for_all(streams))? && ", ""),
        ("a sleep saves a scope's holes", DOMAIN + "blocks.rs", ".chain(holes)", ".chain(holes.take(0))"),
        ("a sleep saves a scope's slabs", DOMAIN + "blocks.rs", ".filter(is_scopes_slab)", ".filter(is_scopes_slab).take(0)"),
        ("what a block parts with waits for its stream", DOMAIN + "blocks.rs", "let Some(stream) = stream else { return Ok(self.idle_tag(front)) };", "let Some(stream) = stream.filter(|_| false) else { return Ok(self.idle_tag(front)) };"),
        ("a block's old view waits for its work", DOMAIN + "blocks.rs", " && self.order.is_done(last.work[0])", ""),
        ("a client's frees are stamped", DOMAIN + "blocks.rs", "        Pending { epoch, ..Pending::default() }\n", "Pending::default()"),
        ("merged holes keep the later epoch", STREAM + "terms.rs", "self.epoch.max(other.epoch)", "self.epoch.min(other.epoch)"),
        ("clients are told apart", DOMAIN + "callers.rs", "let name = (id, client);", "let name = (id, client.map(|_| Client::CONFIGURED));"),
        ("clients are told apart in scopes", DOMAIN + "scopes.rs", "else { 0 }, client)", "else { 0 }, client.map(|_| Client::CONFIGURED))"),
        ("an empty slab waits to be cleared", DOMAIN + "blocks.rs", "epoch: self.fronts[front].freed_in()", "epoch: Default::default()"),
        ("a client's holes wait to be cleared", DOMAIN + "exchange.rs", "parts.fit[hole].tag.epoch <= cleared && ", ""),
        ("a view is unmapped only once cleared", DOMAIN + "blocks.rs", "if epoch <= source.epochs.cleared()", "if true"),
        ("a dead graph's memory waits to be cleared", DOMAIN + "callers.rs", "blocks.parts().fronts[front].role().is_client();", "false;"),
        ("an elder is not reused at once", DOMAIN + "callers.rs", "fronts[id].retire();", ""),
        ("an elder waits for earlier work", SHELL + "ledger.rs", "(!event.is_done()?).then", "false.then"),
        ("`wait` waits", DOMAIN + "exchange.rs", "unsafe { event.order_before(stream) }?;", ""),
        ("`when_done` takes only what is cleared", DOMAIN + "exchange.rs", "epoch <= source.epochs.cleared());", "epoch <= latest);"),
        ("an event clears only earlier frees", "pools/src/epochs.rs", "let last = self.end_present();", "let last = Epoch(self.present.load(SeqCst));"),
        ("an event clears only once it is done", "pools/src/epochs.rs", " && !event.is_done()?", " && false"),
        ("a wait that is turned away clears nothing", "pools/src/epochs.rs", "wait()?.then(", "(wait()? || true).then("),
        ("a wait that fails clears nothing", "pools/src/epochs.rs", "wait()?.then(", "wait().unwrap_or(true).then("),
        ("announced captures close the gate", SHELL + "streams.rs", "_gate: gate.take()", "_gate: gate.take().and(None)"),
        ("other kinds park a client's blocks", SHELL + "ledger.rs", "if entry.needs_clearing {", "if entry.is_stray && entry.needs_clearing {"),
        ("other kinds tell owners apart", SHELL + "owned.rs", ".map(|id| (client, id))", ".map(|_| (client, 0))"),
        ("a free of the other contract is parked", SHELL + "owned.rs", "false => ledger.require_clearing(address, None)", "false => ()"),
        ("a free in a bare capture is parked", SHELL + "ledger.rs", "is_stray) = (true, true)", "is_stray) = (false, false)"),
        ("the default stream is the caller's", SHELL + "streams.rs", "if stream.is_legacy() { self.default_stream(stream) }", "if false { self.default_stream(stream) }"),
        ("by default no context event is recorded", DOMAIN + "exchange.rs", "parts.source.reuse != OwnerStreamReuse::WhenFull && ", ""),
        ("a cache that changes hands is covered by the wait", DOMAIN + "exchange.rs", "self.accounts[to.index()].since = parts.order.all_of(to).until;", ""),
        ("a free on another stream keeps the earlier work", DOMAIN + "mod.rs", "parts.order.is_after(front, earlier);", "true;"),
        ("only unused holes pass behind an earlier event", DOMAIN + "exchange.rs", ".max(since) <= earlier.until", ".max(since) >= Tick::default()"),
        ("a view is unmapped only once its work is done", DOMAIN + "blocks.rs", "&& self.order.ask_if_done(work[0])?\n                && self.order.ask_if_done(work[1])?", ""),
        ("views are cut in every domain", STREAM + "errands.rs", "self.domains.ids().try_for_each(|id| self.cut(", "self.domains.ids().skip(1).try_for_each(|id| self.cut("),
    ],
    "suite": [
        ("a dead graph's holes are stamped", DOMAIN + "callers.rs", "zone, |_| tag);", "zone, |_| Pending::default());"),
        ("a domain records on no attached stream in a capture", DOMAIN + "order.rs", " && !self.expects_captures())?;", ")?;"),
        ("a domain leaves an announced stream alone", DOMAIN + "callers.rs", "if parts.order.is_announced_on(stream) && ", "if false && "),
        ("the ledger records on no attached stream in a capture", SHELL + "ledger.rs", "token.is_some() || self.captures.are_announced()", "token.is_some()"),
        ("a full pool clears", SHELL + "pressure.rs", "        self.clear()\n", "Ok(true)"),
        ("a child's pages are its own", "providers/src/os/pages.rs", "(!self.is_shared()).then", "false.then"),
    ],
    "provider": [
        ("a destroyed context's events are left alone", CUDA + "known.rs", "self.is_alive()?.then(|| Entered", "true.then(|| Entered"),
        ("a green context counts as its primary", CUDA + "known.rs", "if current_is_green(api)?", "if current_is_green(api)? && false"),
        ("clearing covers peers", CUDA + "clearing.rs", "self.peers.in_use()", "vec![self.context.device]"),
        ("old pages get a new peer", CUDA + "peers.rs", "self.mappings.all().into_iter()", "self.mappings.all().into_iter().take(0)"),
        ("many peers get no access unasked", CUDA + "peers.rs", "reaching.len() <= MAX_PEERS", "reaching.len() <= 2 * MAX_PEERS"),
        ("the legacy stream is not asked for its id", CUDA + "streams.rs", "if Stream::from_raw(handle).is_legacy()", "if false"),
        ("a copy's source waits for the other context", "src/cudarc_0_19/visits.rs", "store(true, Relaxed)", "store(false, Relaxed)"),
    ],
}  # fmt: skip


def passes(test, *options):
    environment = os.environ | {"CARGO_TARGET_DIR": str(WORK / "target"), "RUST_BACKTRACE": "0"}
    command = ["cargo", "test", "--workspace", "--test", test, *options]
    return subprocess.run(command, cwd=WORK / "tree", env=environment, capture_output=True).returncode == 0


def is_caught(test, file, text, without):
    path = WORK / "tree" / file
    source = path.read_text()
    if source.count(text) != 1:
        sys.exit(f"{file} no longer has {text!r} once")
    path.write_text(source.replace(text, without))
    if not passes(test, "--no-run"):
        sys.exit(f"{file} does not compile without {text!r}")
    caught = not passes(test)
    path.write_text(source)
    return caught


def main():
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (WORK / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (WORK / "tree" / name).write_bytes((ROOT / name).read_bytes())
    missed = 0
    for test, mutants in MUTANTS.items():
        chosen = [mutant for mutant in mutants if any(word in mutant[0] for word in sys.argv[1:] or [""])]
        if chosen and not passes(test):
            sys.exit(f"`{test}` fails with every safeguard in place")
        for name, *change in chosen:
            caught = is_caught(test, *change)
            print(f"{test:9}{'fails without' if caught else 'MISSES':14} {name}", flush=True)
            missed += not caught
    sys.exit(missed > 0)


main()

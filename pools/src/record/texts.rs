//! The process's stacks and labels, each kept once and known by its number. 0 is none.

use crate::meta::{MetaMap, MetaVec};
use crate::sync::Lock;
use std::hash::BuildHasher;
use std::sync::LazyLock;

/// A longer text is cut.
pub(super) const LONGEST: usize = 32 << 10;
/// Once they take this much, new ones go unrecorded.
const MOST_BYTES: usize = 64 << 20;

struct Texts {
    /// By the hash of what each was made from.
    numbers: MetaMap<u64, u32>,
    /// Where each ends in `bytes`.
    ends: MetaVec<usize>,
    bytes: MetaVec<u8>,
}

static TEXTS: LazyLock<Lock<Texts>> =
    LazyLock::new(|| Lock::new(Texts { numbers: MetaMap::default(), ends: MetaVec::new(), bytes: MetaVec::new() }));

/// Fields with tabs between them. It is apart from the heap, and from the stack of a thread that may have little.
pub(super) struct Draft(MetaVec<u8>);

impl Draft {
    pub(super) fn new() -> Self {
        Self(MetaVec::new())
    }

    /// Control characters become spaces, so that the text stays one line.
    pub(super) fn field(&mut self, text: &[u8]) {
        let separator = (!self.0.is_empty()).then_some(b'\t');
        let bytes = separator.into_iter().chain(text.iter().map(|&byte| byte.max(b' ')));
        let _ = bytes.take(LONGEST - self.0.len()).try_for_each(|byte| self.0.push(byte));
    }
}

/// The number of the text that `key` stands for. `write` runs, with no lock held, if it is new.
pub(super) fn number(key: impl std::hash::Hash, write: impl FnOnce(&mut Draft)) -> u32 {
    let key = rustc_hash::FxBuildHasher.hash_one(key);
    let known = |texts: &Texts| texts.numbers.get(&key).copied().or((texts.bytes.len() > MOST_BYTES).then_some(0));
    if let Some(number) = known(&TEXTS.lock()) {
        return number;
    }
    let mut draft = Draft::new();
    write(&mut draft);
    let texts = &mut *TEXTS.lock();
    let add = |texts: &mut Texts| {
        texts.numbers.try_reserve(1).ok()?;
        texts.bytes.reserve(draft.0.len()).ok()?;
        texts.ends.push(texts.bytes.len() + draft.0.len()).ok()?;
        draft.0.iter().try_for_each(|&byte| texts.bytes.push(byte)).ok()?;
        texts.numbers.insert(key, texts.ends.len() as u32);
        Some(texts.ends.len() as u32)
    };
    known(texts).or_else(|| add(texts)).unwrap_or(0)
}

/// `look` must not allocate.
pub(super) fn read<T>(number: u32, look: impl FnOnce(&[u8]) -> T) -> T {
    let texts = TEXTS.lock();
    let end = |number: u32| number.checked_sub(1).map_or(0, |index| texts.ends[index as usize]);
    look(&texts.bytes[end(number.saturating_sub(1))..end(number)])
}

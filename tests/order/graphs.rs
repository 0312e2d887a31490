//! The part of a random program that captures, replays and destroys graphs.

use crate::program::{Held, Lane, Program};
use crate::world::{Ranges, ScopeId, Use};
use std::ptr::NonNull;
use umpool::Scope;
use umpool::sim::Graph;

/// Bytes that a graph works on.
struct Node {
    block: NonNull<u8>,
    size: usize,
    ranges: Ranges,
    /// Whether it was allocated in the capture.
    is_new: bool,
}

#[derive(Default)]
struct Recording {
    nodes: Vec<Node>,
    /// Work that was left on those bytes by their owner, and so is the program's to order.
    left: Vec<Use>,
}

pub struct Capture {
    /// The first is the origin.
    lanes: Vec<usize>,
    scope: ScopeId,
    is_announced: bool,
    recording: Recording,
    /// How many trims had ended when it began.
    trims: u64,
}

/// One scope, and the graphs in it.
pub struct Family {
    id: ScopeId,
    scope: Option<Scope>,
    graphs: Vec<(Graph, Recording)>,
    last_replay: Option<Use>,
    /// Every stream that it has been captured on.
    lanes: Vec<usize>,
}

impl Program<'_> {
    pub fn replays_of(&self, scope: Option<ScopeId>) -> Option<Use> {
        self.families.iter().find(|family| Some(family.id) == scope)?.last_replay.clone()
    }

    fn is_capturing_in(&self, scope: ScopeId) -> bool {
        self.captures.iter().any(|capture| capture.scope == scope)
    }

    /// A scope knows its streams by their handles, so it takes no more captures once one of them is replaced.
    pub fn forget_graphs_of(&mut self, lane: usize) {
        for family in self.families.iter_mut().filter(|family| family.lanes.contains(&lane)) {
            family.lanes.push(usize::MAX);
        }
    }

    fn begin_capture(&mut self) {
        let (is_announced, mut lanes) = (!self.world.mix.bare_captures || self.rng.u8(..3) > 0, vec![]);
        let is_open = |family: &Family| family.scope.is_some() && !family.lanes.contains(&usize::MAX);
        let shared = (0..self.families.len())
            .find(|&index| {
                is_announced && is_open(&self.families[index]) && !self.is_capturing_in(self.families[index].id)
            })
            .filter(|_| self.rng.u8(..4) > 0);
        // Sharing comes about only on the same stream.
        lanes.extend(shared.map(|index| self.families[index].lanes[0]).filter(|&lane| !self.lanes[lane].is_capturing));
        for _ in lanes.len()..self.rng.usize(1..=2) {
            let may_join = |lane: &Lane| lane.owned.is_some() && !lane.is_hidden && !lane.is_capturing;
            let found = self.pick(|lane| may_join(lane) && (is_announced || !lane.is_attached));
            lanes.extend(found.filter(|lane| !lanes.contains(lane)));
        }
        let Some(&origin) = lanes.first() else { return };
        let index = shared.unwrap_or_else(|| {
            let (id, scope) = (self.world.new_id(), is_announced.then(Scope::new));
            self.families.push(Family { id, scope, graphs: vec![], last_replay: None, lanes: vec![] });
            self.families.len() - 1
        });
        // The outputs of the scope's earlier graphs are often in use right up to the capture.
        for output in 0..self.held.len() {
            if self.held[output].scope == Some(self.families[index].id) && self.rng.bool() {
                self.work(output);
            }
        }
        // Stream-ordered blocks can be freed in the capture only if their work comes before it.
        for &lane in &lanes {
            let wanted: Vec<_> = (0..self.held.len()).map(|_| self.rng.bool()).collect();
            let own = self.held.iter().zip(wanted).filter(|(held, wanted)| held.stream == Some(lane) && *wanted);
            own.for_each(|(held, _)| self.world.follow(self.on(lane), &held.uses));
        }
        let trims = self.world.books().trims.1;
        if let Some(scope) = &self.families[index].scope {
            unsafe { self.world.pool.begin_capture(self.on(origin), scope) }.unwrap();
        }
        self.world.sim().begin_capture(&lanes.iter().map(|&lane| self.on(lane)).collect::<Vec<_>>());
        lanes.iter().for_each(|&lane| self.lanes[lane].is_capturing = true);
        self.families[index].lanes.extend(&lanes);
        let (scope, recording) = (self.families[index].id, Recording::default());
        self.captures.push(Capture { lanes, scope, is_announced, recording, trims });
    }

    fn alloc_in(&mut self, capture: usize) {
        let (lane, scope) = (*self.rng.choice(&self.captures[capture].lanes).unwrap(), self.captures[capture].scope);
        let Some((held, left)) = self.take(Some(lane), Some(scope)) else { return };
        self.world.reserve_for(scope, &held.ranges);
        let recording = &mut self.captures[capture].recording;
        recording.nodes.push(Node { block: held.block, size: held.size, ranges: held.ranges.clone(), is_new: true });
        recording.left.extend(left);
        self.held.push(held);
    }

    /// Frees a block of this capture, of an earlier one, or from before any.
    fn free_in(&mut self, capture: usize) {
        let (lane, scope) = (*self.rng.choice(&self.captures[capture].lanes).unwrap(), self.captures[capture].scope);
        let (stream, sim) = (self.on(lane), self.world.sim());
        let suits = |held: &Held| {
            held.stream == Some(lane)
                && held.scope.is_none_or(|own| own == scope)
                && (held.owner.is_some() || held.uses.iter().all(|used| sim.is_ordered(used.work, Some(stream))))
        };
        let suitable: Vec<_> = (0..self.held.len()).filter(|&index| suits(&self.held[index])).collect();
        let is_output = |&index: &usize| self.held[index].scope.is_some() && !self.held[index].is_in_capture;
        let output = suitable.iter().copied().find(is_output).filter(|_| self.rng.bool());
        let Some(index) = output.or_else(|| self.rng.choice(suitable)) else { return };
        let held = self.held.swap_remove(index);
        self.world.leave(held.block, held.owner, &held.ranges, &held.uses);
        if held.owner.is_some() {
            return unsafe { self.world.pool.free_owned(held.block) }.unwrap();
        } else if held.scope.is_none() {
            // The graph reads it, so the pool must keep it.
            self.world.reserve_for(scope, &held.ranges);
            let recording = &mut self.captures[capture].recording;
            recording.nodes.push(Node { block: held.block, size: held.size, ranges: held.ranges, is_new: false });
        }
        unsafe { self.world.pool.free_async(held.block, stream) }.unwrap();
    }

    fn end_capture(&mut self, capture: usize, aborts: bool) {
        let Capture { lanes, scope, is_announced, recording, trims } = self.captures.swap_remove(capture);
        let index = self.families.iter().position(|family| family.id == scope).unwrap();
        // A bare capture that is spoilt takes its scope with it.
        let graphed = (!is_announced).then(|| self.world.release(scope));
        let graph = self.world.sim().end_capture(self.on(lanes[0]));
        is_announced.then(|| self.world.pool.end_capture(self.on(lanes[0])).unwrap());
        lanes.iter().for_each(|&lane| self.lanes[lane].is_capturing = false);
        self.held.iter_mut().filter(|held| held.scope == Some(scope)).for_each(|held| held.is_in_capture = false);
        match graph {
            Some(graph) if !aborts => {
                graphed
                    .inspect(|()| recording.nodes.iter().for_each(|node| self.world.reserve_for(scope, &node.ranges)));
                self.world.books().counts.graphs += 1;
                self.families[index].graphs.push((graph, recording));
                self.replay(index, self.families[index].graphs.len() - 1, true);
            }
            Some(_) => {}
            None => {
                let had_cause = self.world.mix.clears_unasked || self.world.books().trims.0 > trims;
                (is_announced || !had_cause).then(|| self.world.breach("a capture was spoilt".into()));
                self.world.books().counts.spoilt_captures += 1;
            }
        }
        if self.families[index].scope.is_none() && self.families[index].graphs.is_empty() {
            self.destroy(index);
        }
    }

    /// Launches one of a family's graphs, on any stream.
    ///
    /// Its first launch checks that its bytes carry no work but the program's own. Before a later one, the program may
    /// have used and freed its outputs, and that is not the pool's to order.
    fn replay(&mut self, index: usize, chosen: usize, is_first: bool) {
        let lane = self.eager(true);
        let (stream, world) = (self.on(lane), self.world);
        let family = &mut self.families[index];
        let (graph, recording) = &family.graphs[chosen];
        world.follow(stream, family.last_replay.iter().chain(&recording.left));
        for node in &recording.nodes {
            if world.physical(node.block, node.size).as_ref() != Some(&node.ranges) {
                world.breach(format!("{:p} was unmapped while its graph lives", node.block));
            }
            (is_first && node.is_new).then(|| world.sim().reuse(node.block, node.size, Some(stream)));
        }
        recording.nodes.iter().for_each(|node| _ = world.sim().launch(stream, node.block, node.size));
        family.last_replay = Some(world.end_of(world.sim().launch_graph(stream, graph), stream));
    }

    /// Destroys a scope and its graphs, whose launches may be pending. Its live blocks go on.
    fn destroy(&mut self, index: usize) {
        let family = self.families.swap_remove(index);
        self.world.release(family.id);
        for held in self.held.iter_mut().filter(|held| held.scope == Some(family.id)) {
            (held.scope, held.start) = (None, family.last_replay.clone());
        }
    }

    pub fn graph_step(&mut self) {
        let capture = self.rng.choice(0..self.captures.len());
        let idle: Vec<_> =
            (0..self.families.len()).filter(|&index| !self.is_capturing_in(self.families[index].id)).collect();
        match (self.rng.u32(..100), capture, self.rng.choice(idle)) {
            (0..4, ..) if self.captures.len() < 2 && self.families.len() < 5 => self.begin_capture(),
            (4..7, _, Some(family)) => self.destroy(family),
            (7..25, _, Some(family)) => self
                .rng
                .choice(0..self.families[family].graphs.len())
                .into_iter()
                .for_each(|graph| self.replay(family, graph, false)),
            (25..27, Some(capture), _) => self.end_capture(capture, true),
            (27..37, Some(capture), _) => self.end_capture(capture, false),
            (37..70, Some(capture), _) => self.alloc_in(capture),
            (70.., Some(capture), _) => self.free_in(capture),
            _ => {}
        }
    }

    pub fn end_graphs(&mut self) {
        (0..self.captures.len()).for_each(|_| self.end_capture(0, false));
        (0..self.families.len()).for_each(|_| self.destroy(0));
    }
}

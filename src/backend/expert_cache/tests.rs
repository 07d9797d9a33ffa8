//! The cache against a GPU that only keeps accounts, with Qwen3-30B-A3B's layers and experts.

use std::collections::HashMap;

use super::*;
use crate::Token;
use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::check::random::Random;
use crate::program::*;
use crate::quant::DType;

const LAYERS: usize = 48;
const TOP_K: usize = 8;

/// Layers of routed experts and nothing else, whose down projections have two types.
pub fn program(layers: usize, experts: usize) -> Program {
    let mut r = Random::new(1);
    let mut x = r.input(32);
    let gate = r.linear(DType::Q4_0, experts, 32, 32, false);
    let downs = [DType::Q4_0, DType::Q8_0].map(|dtype| r.linear(dtype, experts, 32, 32, false));
    for layer in 0..layers {
        r.ops.layer = layer;
        let logits = r.input(experts);
        let route = r.ops.push(OpKind::Route(Route::softmax(logits, TOP_K)));
        let [gate, up, down] = [&gate, &gate, &downs[layer % 3 / 2]]
            .map(|like| Linear::new(r.named(like.weight.dtype, 32, 32, like.weight.matrices.clone())));
        let unit = ExpertUnit::Gated(gate, Glu::Silu);
        x = r.ops.push(OpKind::Experts(Experts { x, route, unit, up, down, scale: 1.0, residual: Some(x) }));
    }
    r.ops.layer = layers;
    let head = r.linear(DType::F32, 1, 8, 32, false);
    r.ops.push(OpKind::Matmul(Matmul { x, norm: None, parts: vec![head], glu: None, scale: 1.0, residual: None }));
    r.ops.finish()
}

fn cache(experts: usize, share: f64) -> ExpertCache {
    let program = program(LAYERS, experts);
    let bytes = |program: &Program| program.weights().iter().map(|weight| weight.bytes() as u64).sum();
    let is_experts = |op: &Op| matches!(op.kind, OpKind::Experts(_));
    let room = (bytes(&program.only(is_experts)) as f64 * share) as u64;
    let layout = CacheLayout::new(&program, is_experts, room, bytes).unwrap();
    assert!(layout.bytes <= room && layout.bytes > room / 100 * 98);
    let limits = Sequences::new(&program.cache, 1, 1, 0).limits(64, 64, CacheType::F16);
    let host = DeviceId::Cpu.open(Some(1)).unwrap().load(&layout.host_program(), &limits).unwrap();
    ExpertCache::new(layout, Policy { keeps: true, send_from: Some(8), pinned_layers: 0 }, host)
}

/// Gives out routes, and checks that the slots which come back hold the experts that were chosen.
#[derive(Default)]
struct Accounts {
    pool_of: Vec<usize>,
    /// For each layer, the experts of each row.
    routes: Vec<Vec<usize>>,
    reads: usize,
    /// By pool and slot: the expert, and its batch.
    slots: HashMap<(usize, usize), (ExpertId, u64)>,
    /// What the layer that was started last may still be reading.
    in_use: Vec<(usize, usize)>,
    batches: u64,
    followed: u64,
    /// Each expert that was sent, and how many layers had been routed by then.
    sent: Vec<(ExpertId, usize)>,
    hits: usize,
}

impl Accounts {
    fn new(cache: &ExpertCache) -> Self {
        Self { pool_of: cache.layout.layers.iter().map(|layer| layer.pool).collect(), ..Self::default() }
    }

    fn step(&mut self, cache: &mut ExpertCache, routes: Vec<Vec<usize>>) {
        let rows = routes[0].len() / TOP_K;
        self.routes = routes;
        self.reads = 0;
        self.sent.clear();
        cache.run(self, &Step { tokens: vec![Token(0); rows], outputs: vec![0], ..Step::default() }).unwrap();
        assert_eq!(self.reads, LAYERS);
    }
}

impl Bus for Accounts {
    fn send(&mut self, _layout: &CacheLayout, transfers: &[Transfer]) -> Result<()> {
        self.batches += 1;
        for &Transfer { layer, expert, slot } in transfers {
            let place = (self.pool_of[layer], slot);
            assert!(slot > 0 && !self.in_use.contains(&place));
            self.slots.insert(place, ((layer, expert), self.batches));
            self.sent.push(((layer, expert), self.reads));
        }
        Ok(())
    }

    fn follow(&mut self, batch: u64) -> Result<()> {
        self.followed = self.followed.max(batch);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl StepInParts for Accounts {
    fn bus(&mut self) -> &mut dyn Bus {
        self
    }

    fn run(&mut self, _ops: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, [(_, route), _]: [(BufferId, &mut [f32]); 2]) -> Result<()> {
        for (row, experts) in route.chunks_mut(2 * TOP_K).zip(self.routes[self.reads].chunks(TOP_K)) {
            row.fill(1.0);
            for (choice, &expert) in row.iter_mut().zip(experts) {
                *choice = expert as f32;
            }
        }
        self.reads += 1;
        self.in_use.clear();
        Ok(())
    }

    fn write(&mut self, kind: Filled, _buffer: BufferId, values: &[f32]) -> Result<()> {
        let Filled::Route = kind else { return Ok(()) };
        let layer = self.reads - 1;
        for (row, experts) in values.chunks(2 * TOP_K).zip(self.routes[layer].chunks(TOP_K)) {
            for (choice, &expert) in experts.iter().enumerate().filter(|&(choice, _)| row[TOP_K + choice] != 0.0) {
                let place = (self.pool_of[layer], row[choice] as usize);
                let (held, batch) = self.slots[&place];
                assert!(held == (layer, expert) && batch <= self.followed);
                self.in_use.push(place);
                self.hits += 1;
            }
        }
        self.in_use.sort_unstable();
        self.in_use.dedup();
        Ok(())
    }

    fn clear(&mut self, _buffer: BufferId, _floats: usize) -> Result<()> {
        Ok(())
    }
}

/// One layer's experts, the most recently chosen first.
struct History(Vec<usize>);

impl History {
    /// A token's choices, of which about 67% are among the last eighth of the experts to be chosen. Gives their ranks too.
    fn choose(&mut self, rng: &mut fastrand::Rng) -> (Vec<usize>, Vec<usize>) {
        let recent = self.0.len() / 8;
        let mut ranks = Vec::new();
        while ranks.len() < TOP_K {
            let range = if rng.f32() < 0.67 { 0..recent } else { recent..self.0.len() };
            let rank = std::iter::repeat_with(|| rng.usize(range.clone())).find(|rank| !ranks.contains(rank));
            ranks.extend(rank);
        }
        let chosen: Vec<_> = ranks.iter().map(|&rank| self.0[rank]).collect();
        self.0.retain(|expert| !chosen.contains(expert));
        self.0.splice(0..0, chosen.iter().copied());
        (chosen, ranks)
    }
}

#[test]
fn decoding_hits_about_as_often_as_an_ideal_lru_in_each_layer() {
    for (experts, share) in [(512, 1.0 / 8.0), (128, 1.0 / 8.0), (128, 1.0 / 3.0)] {
        let mut cache = cache(experts, share);
        let mut gpu = Accounts::new(&cache);
        let mut rng = fastrand::Rng::with_seed(5);
        let mut histories: Vec<_> = (0..LAYERS).map(|_| History((0..experts).collect())).collect();
        let mut ideal = 0;
        for token in 0..160 {
            if token == 60 {
                ideal = 0;
                gpu.hits = 0;
            }
            let (routes, ranks): (Vec<_>, Vec<_>) =
                histories.iter_mut().map(|history| history.choose(&mut rng)).unzip();
            ideal += ranks.concat().into_iter().filter(|&rank| rank < (experts as f64 * share) as usize).count();
            gpu.step(&mut cache, routes);
        }
        let [found, ideal] = [gpu.hits, ideal].map(|hits| hits as f64 / (LAYERS * TOP_K) as f64);
        println!("{share:.3} of {experts} experts: {found:.1}% hit, and {ideal:.1}% in an ideal LRU");
        assert!(ideal > 65.0 && found > ideal - 5.0);
    }
}

#[test]
fn a_prompt_sends_each_expert_once_a_step_and_a_layer_ahead() {
    let mut cache = cache(128, 1.0 / 3.0);
    let mut gpu = Accounts::new(&cache);
    let mut rng = fastrand::Rng::with_seed(5);
    let mut sent = Vec::new();
    for _ in 0..2 {
        let mut routes: Vec<Vec<_>> =
            (0..LAYERS).map(|_| (0..2048 * TOP_K).map(|_| rng.usize(..128)).collect()).collect();
        // The last layer has only the output's row.
        routes[LAYERS - 1] = (0..TOP_K).collect();
        let choices = routes.concat().len();
        gpu.hits = 0;
        gpu.step(&mut cache, routes);
        assert_eq!(gpu.hits, choices);
        let (last, others): (Vec<_>, Vec<_>) = gpu.sent.iter().partition(|((layer, _), _)| *layer == LAYERS - 1);
        assert!(last.len() <= TOP_K && others.iter().all(|&((layer, _), routed)| routed == layer));
        let distinct: std::collections::HashSet<_> = gpu.sent.iter().map(|(expert, _)| expert).collect();
        assert_eq!(distinct.len(), gpu.sent.len());
        sent.push(gpu.sent.len());
    }
    // The second step finds what the first has left, but for the two layers of each pool that take turns.
    let kept = cache.layout.slots() - 2 * 128 * cache.layout.pools.len();
    assert!(sent[0] == 47 * 128 + TOP_K && sent[1] <= sent[0] - kept, "{sent:?}");
}

#[test]
fn a_slow_bus_is_given_few_experts_to_keep() {
    let mut cache = cache(128, 1.0 / 3.0);
    cache.costs.fill(SendCost { choices: 8.0, interval: Duration::from_secs(3600) });
    let mut gpu = Accounts::new(&cache);
    gpu.step(&mut cache, vec![(0..TOP_K).collect(); LAYERS]);
    assert!((TOP_K..=TOP_K + 1).contains(&gpu.sent.len()));
}

//! Drafts may change no bit of a reply: in a step of few rows, each must get what it gets when it is decoded alone.

use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, Limits};
use crate::check::random::{TOKENS, fill_pools};
use crate::program::{CacheType, PageId, Program, StateSlots, Step};

const ROWS: usize = 8;
/// The rows start a sequence, or cross a depth at which attention is split further.
const DEPTHS: [usize; 3] = [0, 123, 1021];
const MAX_CELLS: usize = 1100;

/// A program on a device, which runs the same tokens from the same cache again and again.
struct Trial<'a> {
    program: &'a Program,
    limits: Limits,
    backend: Box<dyn Backend>,
    tokens: [Token; ROWS],
}

impl Trial<'_> {
    /// The bits of every row's logits, and the pools afterwards, where the steps have so many rows.
    fn run(&mut self, depth: usize, lengths: &[usize]) -> (Vec<u32>, Vec<u8>) {
        let Self { program, limits, backend, tokens } = self;
        fill_pools(&mut **backend, program, limits, 3).unwrap();
        let mut sequences = Sequences::new(&program.cache, 1, MAX_CELLS, 0);
        sequences.rewind(0, depth);
        let mut rest = &tokens[..];
        let mut logits = Vec::new();
        let mut from = (depth > 0).then_some(PageId(0));
        for &length in lengths {
            let mut step = Step::default();
            sequences.extend(&mut step, 0, rest.split_off(..length).unwrap(), length);
            step.make_up_inputs(program, || 0.25);
            if let Some(state) = &mut step.spans[0].state {
                *state = StateSlots { from: from.replace(PageId(1)), to: PageId(1) };
            }
            logits.extend(backend.run(&step).unwrap().iter().map(|logit| logit.to_bits()));
        }
        assert!(logits.iter().all(|&bits| f32::from_bits(bits).is_finite()));
        let mut pools = Vec::new();
        for (group, &count) in limits.pages.iter().enumerate() {
            let pages: Vec<_> = (0..count as u32).map(PageId).collect();
            let mut bytes = vec![0; pages.len() * program.cache.page_bytes(group, limits.cache_type)];
            backend.read_pages(group, &pages, &mut bytes).unwrap();
            pools.extend(bytes);
        }
        (logits, pools)
    }
}

fn assert_same_bits(
    device: &dyn Device,
    name: &str,
    program: &Program,
    cache_type: CacheType,
    rng: &mut fastrand::Rng,
) {
    let sequences = Sequences::new(&program.cache, 1, MAX_CELLS, 0);
    let limits = Limits { poison: true, ..sequences.limits(ROWS, ROWS, cache_type) };
    let backend = device.load(program, &limits).unwrap();
    let tokens = std::array::from_fn(|_| Token(rng.u32(..TOKENS as u32)));
    let mut trial = Trial { program, limits, backend, tokens };
    let depths = if program.cache.layers.is_empty() { &DEPTHS[1..2] } else { &DEPTHS };
    for &depth in depths {
        let (expected, expected_pools) = trial.run(depth, &[1; ROWS]);
        let first = rng.usize(2..ROWS);
        for lengths in [&[ROWS][..], &[first, ROWS - first]] {
            let (found, pools) = trial.run(depth, lengths);
            let differing = found.iter().zip(&expected).position(|(found, expected)| found != expected);
            let row = differing.map(|at| at / program.output_width());
            assert_eq!(row, None, "{name}: a row has other bits in steps of {lengths:?} from depth {depth}");
            assert!(pools == expected_pools, "{name}: the cache differs after steps of {lengths:?} from depth {depth}");
        }
    }
}

/// For these of the models in tests/models.
pub fn assert_models_keep_their_bits(device: &dyn Device, names: &[&str]) {
    let mut rng = fastrand::Rng::with_seed(1);
    for name in names {
        assert_same_bits(device, name, &super::test_program(name), CacheType::F16, &mut rng);
    }
}

/// For the ops of `segno check` whose names are chosen.
pub fn assert_ops_keep_their_bits(device: &dyn Device, is_chosen: impl Fn(&str) -> bool) {
    let mut rng = fastrand::Rng::with_seed(2);
    let cases = crate::check::all();
    // An encoder's rows see each other, and have no cache.
    let chosen = cases.iter().filter(|case| is_chosen(&case.name) && !case.name.starts_with("self_attend"));
    let programs: Vec<_> = chosen.filter_map(|case| Some((&case.name, case.program()?))).collect();
    assert!(!programs.is_empty());
    for (name, (program, cache_type)) in programs {
        assert_same_bits(device, name, &program, cache_type, &mut rng);
    }
}

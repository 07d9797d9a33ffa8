//! Steps that are taken back in part, or end early, must leave the cache as shorter or whole steps do.

use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, Limits};
use crate::check::random::fill_pools;
use crate::program::{CacheType, OpKind, PageId, Program, StateSlots, Step};

const SEQUENCES: usize = 3;

fn sequences(program: &Program) -> Sequences {
    Sequences::new(&program.cache, SEQUENCES, 96, 0)
}

fn load(device: &dyn Device, program: &Program) -> (Box<dyn Backend>, Limits) {
    let limits = Limits { poison: true, ..sequences(program).limits(20, 20, CacheType::F16) };
    (device.load(program, &limits).unwrap(), limits)
}

/// So many rows of each sequence, all of them outputs. The last starts here, and the others go on from another slot.
fn step(program: &Program, lengths: [usize; SEQUENCES]) -> Step {
    let mut sequences = sequences(program);
    let mut step = Step::default();
    for (sequence, length) in lengths.into_iter().enumerate().filter(|(_, length)| *length > 0) {
        let depth = [30, 61, 0][sequence];
        sequences.rewind(sequence, depth);
        let tokens: Vec<_> = (0..length).map(|row| Token((3 + 7 * sequence + row) as u32)).collect();
        sequences.extend(&mut step, sequence, &tokens, length);
        if let Some(state) = &mut step.spans.last_mut().unwrap().state {
            let from = PageId(2 * sequence as u32);
            *state = StateSlots { from: (depth > 0).then_some(from), to: PageId(from.0 + 1) };
        }
    }
    step
}

fn read_pool(backend: &mut dyn Backend, program: &Program, limits: &Limits, group: usize) -> Vec<u8> {
    let pages: Vec<_> = (0..limits.pages[group] as u32).map(PageId).collect();
    let mut bytes = vec![0; pages.len() * program.cache.page_bytes(group, limits.cache_type)];
    backend.read_pages(group, &pages, &mut bytes).unwrap();
    bytes
}

/// For a model of tests/models that has recurrent state.
pub fn assert_rewinds(device: &dyn Device, name: &str) {
    let program = &super::test_program(name);
    let group = program.cache.recurrent_group().unwrap();
    let (mut backend, limits) = load(device, program);
    let backend = &mut *backend;
    let run = |backend: &mut dyn Backend, lengths, tentative: &[usize]| {
        fill_pools(backend, program, &limits, 6).unwrap();
        backend.run(&Step { tentative: tentative.to_vec(), ..step(program, lengths) }).unwrap().to_vec()
    };
    for (drafted, rewound, staying) in
        [([8, 0, 0], &[(0, 3)][..], [3, 0, 0]), ([3, 1, 4], &[(2, 2), (0, 1)], [1, 1, 2])]
    {
        run(backend, staying, &[]);
        let expected = read_pool(backend, program, &limits, group);
        let logits = run(backend, drafted, &[]);
        assert!(!backend.rewind(rewound).unwrap(), "{name}: no span was tentative");
        let tentative: Vec<_> = rewound.iter().map(|&(span, _)| span).collect();
        assert!(run(backend, drafted, &tentative) == logits, "{name}: tentative spans change the logits");
        assert!(read_pool(backend, program, &limits, group) != expected);
        assert!(backend.rewind(rewound).unwrap());
        assert!(read_pool(backend, program, &limits, group) == expected, "{name}: {drafted:?} back to {staying:?}");
    }

    // With more rows the products round differently, so the same step is compared, rewound by nothing.
    run(backend, [5, 3, 8], &[0, 1, 2]);
    let expected = read_pool(backend, program, &limits, group);
    backend.copy_page(group, PageId(0), PageId(3)).unwrap();
    assert!(backend.rewind(&[(0, 5), (1, 3), (2, 8)]).unwrap());
    assert!(read_pool(backend, program, &limits, group) == expected, "{name}: 16 rows");
    run(backend, [8, 8, 1], &[0]);
    assert!(!backend.rewind(&[(0, 1)]).unwrap(), "{name}: 17 rows are not kept");
}

/// With `stores_end` after its first layer's store, a step that asks for nothing fills that layer and no other.
pub fn assert_steps_end_early(device: &dyn Device) {
    let mut program = super::test_program("llama");
    let store = program.ops.iter().position(|op| matches!(op.kind, OpKind::RopeStore(_))).unwrap();
    program.stores_end = Some(store + 1);
    let (mut backend, limits) = load(device, &program);
    let mut pool_after = |step: Option<&Step>| {
        fill_pools(&mut *backend, &program, &limits, 6).unwrap();
        if let Some(step) = step {
            backend.run(step).unwrap();
        }
        read_pool(&mut *backend, &program, &limits, 0)
    };
    let before = pool_after(None);
    let page_bytes = program.cache.page_bytes(0, limits.cache_type);
    let first_layer = program.cache.layer_bytes(0, limits.cache_type);
    for rows in [1, 3] {
        let mut step = step(&program, [rows, 0, 0]);
        let whole = pool_after(Some(&step));
        let is_stored = |at: usize| first_layer.iter().any(|bytes| bytes.contains(&(at % page_bytes)));
        let expected: Vec<_> = (0..whole.len()).map(|at| if is_stored(at) { whole[at] } else { before[at] }).collect();
        assert!(expected != whole && expected != before);
        step.outputs.clear();
        assert!(pool_after(Some(&step)) == expected, "{rows} rows");
    }
}

/// The same for n-grams, pooled blocks and decays by channel.
pub fn assert_other_state_rewinds(device: &dyn Device) {
    // The first has no op that the third lacks.
    for name in super::families_with_other_state().iter().skip(1) {
        assert_rewinds(device, name);
    }
}

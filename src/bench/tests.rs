use super::*;
use crate::Token;
use crate::backend::Ceilings;
use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::testing::{assert_timers_work, fixture};

#[test]
fn window_layers_count_only_their_window() {
    let program = Model::new(&Gguf::open(&fixture("gemma3.gguf")).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 1000, 0);
    let mut step = Step::default();
    sequences.rewind(0, 999);
    sequences.extend(&mut step, 0, &[Token(1)], 1);
    let attention = program.ops.iter().filter(|op| matches!(op.kind, OpKind::Attend(_)));
    let work: Vec<Work> = attention.map(|op| Work::of(op, &program, &step, CacheType::F16)).collect();
    // Four heads of 64 over two KV heads, with Q read and the result written in f32.
    let over =
        |cells: f64| Work { bytes: cells * 2.0 * 64.0 * 4.0 + 2.0 * 256.0 * 4.0, operations: cells * 4.0 * 256.0 };
    assert_eq!(work[4..], [over(64.0), over(1000.0)]);
}

#[test]
fn kernel_names_are_distinct() {
    let names: Vec<String> = kernels::all().into_iter().map(|kernel| kernel.name).collect();
    assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), names.len());
}

#[test]
fn the_cpu_times_its_kernels() {
    assert_timers_work(&*DeviceId::Cpu.open(Some(1)).unwrap());
}

#[test]
fn a_kernel_at_both_ceilings_is_drawn_on_the_ridge() {
    let ceilings = Ceilings { bytes_per_second: 2e9, operations_per_second: 6e10, float_operations_per_second: 1e10 };
    let timing = kernels::Timing {
        name: "a<b".into(),
        seconds: 1.0,
        samples: vec![1.0],
        work: Work { bytes: 2e9, operations: 6e10 },
        quantised: true,
    };
    assert_eq!(timing.shares(&ceilings), [1.0, 1.0]);
    let svg = roofline::svg("R&D", ceilings, &[timing]);
    let (x, y) = svg.rsplit_once("cx=\"").unwrap().1.split_once("\" cy=\"").unwrap();
    assert!(svg.contains(&format!("L{x} {}H", y.split('"').next().unwrap())), "{svg}");
    assert!(svg.contains("R&amp;D") && !svg.contains("a<b"));
}

#[test]
fn a_profile_counts_every_layer_and_every_weight() {
    let program = Model::new(&Gguf::open(&fixture("llama.gguf")).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 1, 0);
    let mut step = Step::default();
    sequences.extend(&mut step, 0, &[Token(1)], 1);
    let device = DeviceId::Cpu.open(Some(1)).unwrap();
    let mut backend = device.load(&program, &sequences.limits(1, 1, CacheType::F16)).unwrap();
    let shares = profile::split_by_op(&mut *backend, &program, &step, CacheType::F16, 1).unwrap();
    assert_eq!(shares.iter().find(|share| share.op == "rope_store, attend").unwrap().count, 2);
    let products = shares.iter().filter(|share| share.op.starts_with("matmul"));
    assert_eq!(products.map(|share| share.count).sum::<usize>(), 2 * 4 + 1);
}

use super::*;
use crate::backend::select::DeviceId;
use crate::program::*;
use crate::quant::DType;
use crate::testing::faulty::Faulty;
use crate::testing::{families_with_other_state, test_program, test_programs};

const Q8_0: CacheType = CacheType { k: DType::Q8_0, v: DType::Q8_0 };

fn programs_of_every_kind() -> impl Iterator<Item = (String, Program)> {
    let encoders = ["bert", "modern-bert"].map(|name| format!("encoders/{name}"));
    let others = encoders.into_iter().chain(families_with_other_state());
    test_programs().into_iter().chain(others.map(|name| (name.clone(), test_program(&name))))
}

#[test]
fn the_cpu_passes_for_every_model_with_room_to_spare() {
    let cpu = DeviceId::Cpu.open(Some(1)).unwrap();
    let mut seen = std::collections::HashSet::new();
    for (model, program) in programs_of_every_kind() {
        let small = cases(&*cpu, &program, Q8_0, Size::Small);
        for case in small.into_iter().chain(cases(&*cpu, &program, CacheType::F16, Size::Full)) {
            if seen.insert(case.shape.clone()) {
                let share = case.run(&*cpu).unwrap_or_else(|error| panic!("{model}, {}: {error}", case.name));
                assert!(share < 0.7, "{model}, {}: {share}", case.name);
            }
        }
    }
}

#[test]
fn layers_that_differ_only_in_their_data_share_their_cases() {
    let (_, program) = test_programs().into_iter().find(|(model, _)| model == "gemma3").unwrap();
    let names: Vec<String> = excerpts(&program).iter().map(Excerpt::name).collect();
    let attention: Vec<_> = names.iter().filter(|name| name.starts_with("attend")).collect();
    assert_eq!(attention, ["attend 4/2x64, window 64", "attend 4/2x64"]);
    assert!(names.len() <= 10 && program.ops.len() > 40, "{names:?}");
}

/// Says whether the fault applies to the op.
type Plant = fn(&mut OpKind) -> bool;

/// What a kernel might get wrong.
const FAULTS: &[(&str, Plant)] = &[
    ("a result too large", |op| match op {
        OpKind::Embed(Embed { scale, .. })
        | OpKind::Norm(Norm { scale, .. })
        | OpKind::Matmul(Matmul { scale, .. })
        | OpKind::Experts(Experts { scale, .. })
        | OpKind::Attend(Attend { scale, .. }) => {
            *scale *= 1.3;
            true
        }
        _ => false,
    }),
    ("no residual", |op| match op {
        OpKind::Norm(Norm { residual, .. })
        | OpKind::Matmul(Matmul { residual, .. })
        | OpKind::Experts(Experts { residual, .. }) => residual.take().is_some(),
        _ => false,
    }),
    ("no fused norm", |op| matches!(op, OpKind::Matmul(_)) && product(op).norm.take().is_some()),
    ("no bias", |op| matches!(op, OpKind::Matmul(_)) && product(op).parts[0].bias.take().is_some()),
    ("a wrong last row", |op| {
        let OpKind::Matmul(op) = op else { return false };
        let weight = &mut op.parts.last_mut().unwrap().weight;
        let mut bytes = weight.matrices[0].to_vec();
        let row_bytes = weight.dtype.row_bytes(weight.cols);
        bytes.copy_within(..row_bytes, (weight.rows - 1) * row_bytes);
        weight.matrices[0] = bytes.into();
        weight.rows > 1
    }),
    ("other heads' matrices", |op| {
        let OpKind::HeadMatmul(op) = op else { return false };
        op.stack.weight.matrices.reverse();
        true
    }),
    ("no gate", |op| match op {
        OpKind::Norm(op) => op.gate.take().is_some(),
        OpKind::Attend(op) => op.gate.take().is_some(),
        _ => false,
    }),
    ("no sinks", |op| if let OpKind::Attend(op) = op { op.sinks.take().is_some() } else { false }),
    ("other pairs", |op| {
        let (OpKind::RopeStore(RopeStore { rope, .. }) | OpKind::StoreBlocks(StoreBlocks { rope, .. })) = op else {
            return false;
        };
        rope.pairing = if rope.pairing == Pairing::Halves { Pairing::Adjacent } else { Pairing::Halves };
        !rope.frequencies.is_empty()
    }),
    ("queries in place of keys that are not rotated", |op| match op {
        OpKind::RopeStore(RopeStore { q, rope, store: Some(store), .. }) if rope.frequencies.is_empty() => {
            store.k = q.columns(0, store.k.width);
            true
        }
        _ => false,
    }),
    ("flatter attention among rows", |op| {
        let OpKind::SelfAttend(op) = op else { return false };
        op.scale /= 2.0;
        true
    }),
    ("a vector backwards", |op| match op {
        OpKind::Conv(Conv { weight: vector, .. }) | OpKind::Scan(Scan { a: vector, .. }) => {
            *vector = vector.iter().rev().copied().collect();
            true
        }
        _ => false,
    }),
    ("other experts' shares", |op| {
        let OpKind::Route(op) = op else { return false };
        op.expert_scale = Some(vec![0.3; op.logits.width].into());
        true
    }),
    ("other blocks or rows", |op| {
        match op {
            OpKind::Compress(op) => op.block /= 2,
            OpKind::StoreBlocks(op) => op.norm = Some(Rms { weight: vec![0.5; op.x.width].into(), eps: 0.0 }),
            OpKind::SelectBlocks(op) => {
                op.q.width /= 2;
                op.heads /= 2;
            }
            OpKind::Ngrams(op) => op.multipliers = Integers::new(&vec![3; op.order()]),
            _ => return false,
        }
        true
    }),
    ("streams mixed up", |op| {
        let OpKind::Streams(op) = op else { return false };
        match op {
            Streams::Read { scale, .. } => *scale *= 1.3,
            Streams::Write { x, y, .. } => *y = x.columns(0, y.width),
            Streams::Balance { rounds, .. } => *rounds = 1,
            Streams::Offer { keys, queries, .. } => *keys = *queries,
        }
        true
    }),
    ("operands mixed up", |op| {
        let OpKind::Elementwise(op) = op else { return false };
        match op {
            Elementwise::SoftCap { cap, .. } => *cap /= 2.0,
            Elementwise::Glu { gate: a, up: b, .. }
            | Elementwise::GatedAdd { base: a, x: b, .. }
            | Elementwise::Concat { left: a, right: b } => std::mem::swap(a, b),
            Elementwise::Activate { activation, .. } => *activation = Activation::Identity,
            Elementwise::Clamp { high, .. } => *high /= 2.0,
            Elementwise::Pick { columns, .. } => *columns = columns.iter().rev().copied().collect(),
            Elementwise::Add { left, right } => *left = *right,
            Elementwise::Multiply { x, factors } => *factors = x.columns(0, factors.width),
        }
        true
    }),
];

fn product(op: &mut OpKind) -> &mut Matmul {
    if let OpKind::Matmul(op) = op { op } else { unreachable!() }
}

#[test]
fn a_fault_in_any_op_of_any_model_is_caught() {
    let mut seen = std::collections::HashSet::new();
    for (model, program) in programs_of_every_kind() {
        let cpu = DeviceId::Cpu.open(Some(1)).unwrap();
        for (excerpt, case) in excerpts(&program).iter().zip(cases(&*cpu, &program, CacheType::F16, Size::Small)) {
            if !seen.insert(case.shape.clone()) {
                continue;
            }
            for op in &excerpt.ops {
                let name = op.kind.name();
                let faults: Vec<_> = FAULTS.iter().filter(|(_, plant)| plant(&mut op.kind.clone())).collect();
                assert!(!faults.is_empty(), "no fault is planted in {name}");
                for &(fault, plant) in faults {
                    // An op's inputs are embeddings too, and come first.
                    let device = Faulty::new(move |program| {
                        plant(&mut program.ops.iter_mut().rfind(|op| op.kind.name() == name).unwrap().kind);
                    });
                    assert!(case.run(&device).is_err(), "{model}, {}: {fault} in {name} passes", case.name);
                }
            }
        }
    }
}

#[test]
fn a_window_one_cell_short_is_caught_however_long_it_is() {
    let (_, mut program) = test_programs().into_iter().find(|(model, _)| model == "gemma3").unwrap();
    for group in program.cache.groups.iter_mut().filter(|group| **group != Group::Full) {
        *group = Group::Window(4096);
    }
    let device = Faulty::new(|program| {
        if let Some(Group::Window(size)) = program.cache.groups.first_mut() {
            *size -= 1;
        }
    });
    let cases = cases(&device, &program, CacheType::F16, Size::Small);
    let failed: Vec<_> = cases.iter().filter(|case| case.run(&device).is_err()).map(|case| &case.name).collect();
    assert_eq!(failed, ["attend 4/2x64, window 4096"]);
}

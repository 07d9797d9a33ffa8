use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use super::*;
use crate::Token;
use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::placement::{Offload, weight_bytes};
use crate::program::{CacheType, PageId, Step};
use crate::testing::card::Card;
use crate::testing::{assert_models_match, fixture};

fn cards(memories: &[u64], offload: Offload) -> (Devices, Arc<AtomicUsize>) {
    let steps = Arc::new(AtomicUsize::new(0));
    let card = |(index, &free): (usize, &u64)| {
        let steps = steps.clone();
        Card::boxed(&format!("card:{index}"), free, move |_| {
            steps.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    };
    let members = memories.iter().enumerate().map(card).collect();
    (Devices::new(members, || DeviceId::Cpu.open(Some(1)), offload).unwrap(), steps)
}

fn model(name: &str) -> (Program, Sequences, Limits) {
    let program = Model::new(&Gguf::open(&fixture(&format!("{name}.gguf"))).unwrap()).unwrap().program;
    let sequences = Sequences::new(&program.cache, 1, 64, 0);
    let limits = sequences.limits(8, 1, CacheType::F16);
    (program, sequences, limits)
}

fn alone<'a>(program: &'a Program, limits: &'a Limits) -> Demand<'a> {
    static NOTHING: LazyLock<Beside> = LazyLock::new(Beside::default);
    Demand { program, limits, beside: &NOTHING }
}

#[test]
fn every_model_matches_transformers_however_it_is_cut() {
    let every_layer_apart = Offload { shares: vec![1.0; 16], ..Offload::default() };
    assert_models_match(&cards(&[u64::MAX; 16], every_layer_apart).0);
    let experts_on_the_host = Offload { cpu_experts: Some(usize::MAX), ..Offload::default() };
    assert_models_match(&cards(&[u64::MAX], experts_on_the_host).0);
}

#[test]
fn pages_are_the_same_bytes_as_on_one_device() {
    for name in ["gemma4", "qwen3next", "gpt-oss"] {
        let run = |devices: Devices| {
            let (program, mut sequences, limits) = model(name);
            let mut step = Step::default();
            let mut backend = devices.load(&program, &limits).unwrap();
            let mut pages = Vec::new();
            for (group, &count) in limits.pages.iter().enumerate() {
                let ids = [PageId(1), PageId(0)];
                let size = program.cache.page_bytes(group, CacheType::F16);
                assert_eq!(count, ids.len());
                // Small, finite numbers in both f16 and f32.
                let before: Vec<u8> = (0..2 * size).map(|index| (index % 47) as u8).collect();
                backend.write_pages(group, &ids, &before).unwrap();
                pages.push((ids, before));
            }
            sequences.rewind(0, 36);
            sequences.extend(&mut step, 0, &[Token(400)], 1);
            let logits = backend.run(&step).unwrap().to_vec();
            for (group, (ids, bytes)) in pages.iter_mut().enumerate() {
                backend.read_pages(group, ids, bytes).unwrap();
            }
            (logits, pages)
        };
        let apart = Offload { shares: vec![1.0; 16], cpu_experts: Some(1), ..Offload::default() };
        assert!(run(cards(&[u64::MAX; 16], apart).0) == run(cards(&[u64::MAX], Offload::default()).0), "{name}");
    }
}

#[test]
fn decode_step_crosses_each_boundary_once() {
    let (program, mut sequences, limits) = model("gemma3");
    let mut step = Step::default();
    let (devices, steps) = cards(&[u64::MAX; 3], Offload { shares: vec![1.0; 3], ..Offload::default() });
    sequences.extend(&mut step, 0, &[Token(400)], 1);
    devices.load(&program, &limits).unwrap().run(&step).unwrap();
    assert_eq!(steps.load(Ordering::Relaxed), 3);
}

#[test]
fn experts_leave_first_and_then_layers() {
    let (program, _, limits) = model("qwen3next");
    let whole = crate::placement::footprint(&program, &limits);
    let all = layers(&program);
    let mut seen = Vec::new();
    for percent in (1..=120).rev() {
        let (devices, _) = cards(&[whole * percent / 100], Offload::default());
        let Layout { gpu_layers, cpu_experts, .. } = devices.fitted(alone(&program, &limits));
        assert!(devices.place(alone(&program, &limits)).unwrap().shares[0].need.total() <= whole * percent / 100);
        seen.push((all - gpu_layers, cpu_experts));
    }
    seen.dedup();
    let experts = all - 1;
    let expected: Vec<_> =
        (0..experts).map(|count| (0, count)).chain((0..=all).map(|count| (count, experts))).collect();
    assert_eq!(seen, expected);
}

#[test]
fn larger_card_takes_more_layers() {
    let (program, _, limits) = model("gemma3");
    let shares = cards(&[3 << 30, 1 << 30], Offload::default()).0.place(alone(&program, &limits)).unwrap().shares;
    assert_eq!([0, 1].map(|device| &shares[device].contents), ["layers 0 to 4", "layer 5 and the head"]);
}

#[test]
fn refusal_names_flags_that_fit() {
    let (program, _, limits) = model("gemma3");
    let plan = |gpu_layers| {
        cards(&[3 << 19], Offload { gpu_layers: Some(gpu_layers), ..Offload::default() })
            .0
            .place(alone(&program, &limits))
    };
    let message = plan(99).err().unwrap().to_string();
    let advised = message.strip_prefix("the model needs 3 MiB on card:0, which has 1 MiB free: -ngl ").expect(&message);
    assert!(plan(advised.strip_suffix(" would fit").unwrap().parse().unwrap()).is_ok());
}

#[test]
fn a_card_of_unknown_size_is_not_fitted_with_a_huge_cache() {
    let (program, _, limits) = model("llama");
    let (devices, _) = cards(&[0], Offload::default());
    let with_cache = |mib: usize| Limits {
        pages: vec![(mib << 20) / program.cache.page_bytes(0, CacheType::F16)],
        ..limits.clone()
    };
    assert_eq!([1024, 1025].map(|mib| devices.holds(alone(&program, &with_cache(mib)), true)), [true, false]);
}

#[test]
fn weights_that_nearly_fill_the_host_leave_the_context_alone() {
    let (program, _, limits) = model("llama");
    let rest = crate::placement::footprint(&program, &limits) - weight_bytes(&program);
    let holds = |spare: u64| {
        let host = Card::boxed("cpu", weight_bytes(&program) + spare, |_| Ok(()));
        Devices::new(vec![host], || unreachable!(), Offload::default()).unwrap().holds(alone(&program, &limits), true)
    };
    assert_eq!([rest * 3 / 2, rest].map(holds), [true, false]);
}

#[test]
fn weights_that_a_head_shares_count_once() {
    let (program, _, limits) = model("llama");
    let head = program.only(|op| op.layer + 1 == layers(&program));
    let beside = Beside::program(&head, &limits);
    let (devices, _) = cards(&[u64::MAX], Offload::default());
    let weights = |demand| devices.place(demand).unwrap().shares[0].need.weights;
    let shared =
        weights(alone(&program, &limits)) - weights(Demand { program: &program, limits: &limits, beside: &beside });
    assert!(shared > 0 && shared == weight_bytes(&head));
}

#[test]
fn a_host_whose_resident_part_cannot_fit_is_refused_with_the_sizes() {
    let (program, _, limits) = model("qwen3next");
    let host = Card::boxed("cpu", 1000, |_| Ok(()));
    let devices = Devices::new(vec![host], || unreachable!(), Offload::default()).unwrap();
    let message = devices.place(alone(&program, &limits)).err().unwrap().to_string();
    assert!(message.contains("that stay in the file, which has 0 MiB free: its weights alone take"), "{message}");
}

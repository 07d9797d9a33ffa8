use std::path::{Path, PathBuf};

use super::*;
use crate::Token;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::check::model::{Feed, Trial, recorded_models};
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::{Builder, CacheType, Embed, LOGIT_BLOCK, Linear, Matmul, OpKind, Step, Weight};
use crate::quant::{self, DType};
use crate::testing::{assert_kernels_match, assert_models_match, assert_quantised_models_match, fixture, smollm2};

fn devices(threads: usize) -> impl Iterator<Item = Cpu> {
    Kernels::available().into_iter().map(move |kernels| {
        println!("{} kernels", kernels.name);
        Cpu::with(kernels, threads).unwrap()
    })
}

#[test]
fn every_kernel_set_matches_the_reference() {
    for device in devices(3) {
        assert_kernels_match(&device);
    }
}

#[test]
fn every_family_matches_transformers() {
    crate::testing::assert_references_match(&Cpu::new(Some(2)).unwrap(), "families");
}

#[test]
fn blocks_of_real_sizes_match_transformers() {
    crate::testing::assert_references_match(&Cpu::new(Some(2)).unwrap(), "real-sizes");
}

#[test]
fn every_kernel_set_runs_every_model() {
    for device in devices(2) {
        assert_models_match(&device);
    }
}

#[test]
fn every_kernel_set_is_about_as_exact_as_llama_cpp_on_quantised_models() {
    for device in devices(2) {
        assert_quantised_models_match(&device);
    }
}

/// Feeds a seeded prompt whole, and then in other ways, by other kernel sets and numbers of threads.
fn assert_same_bits(path: &Path, length: usize, vocabulary: u32) {
    let mut rng = fastrand::Rng::with_seed(7);
    let tokens: Vec<_> = (0..length).map(|_| Token(rng.u32(..vocabulary))).collect();
    let positions = [0, 30, 127, 256, 300, 513, length - 2, length - 1];
    let mut expected = None;
    for (turn, feed) in Feed::ALL.into_iter().enumerate() {
        // `portable` has no fused multiply-add, so it agrees only with itself.
        let mut sets = Kernels::available();
        sets.truncate((sets.len() - 1).max(1));
        let kernels = sets.swap_remove(turn % sets.len());
        let name = kernels.name;
        let device = Cpu::with(kernels, [2, 5, 1, 3][turn]).unwrap();
        let mut trial = Trial::new(&device, path, length, positions.len()).unwrap();
        let found = trial.logprobs(&tokens, &positions, feed).unwrap();
        assert!(found.iter().flatten().all(|logprob| logprob.is_finite()));
        assert!(*expected.get_or_insert_with(|| found.clone()) == found, "{path:?}, {feed:?}, {name}");
    }
}

#[test]
fn no_chunk_batch_thread_count_or_kernel_set_changes_a_bit() {
    let mut paths = recorded_models(&std::env::var_os("SEGNO_TEST_MODELS").map_or(fixture(""), PathBuf::from)).unwrap();
    paths.extend(["q4_k_m", "iq4_xs"].map(|quant| fixture(&format!("quantised/llama-{quant}.gguf"))));
    for path in paths {
        assert_same_bits(&path, 650, 768);
    }
}

#[test]
fn the_bits_hold_with_sparse_attention_streams_and_ngrams() {
    for name in crate::testing::families_with_other_state() {
        assert_same_bits(Path::new(&format!("{name}.gguf")), 650, 768);
    }
}

#[test]
fn the_bits_hold_where_attention_takes_longer_segments() {
    assert_same_bits(&fixture("qwen3.gguf"), 4700, 768);
}

#[test]
fn the_bits_hold_on_real_weights() {
    let Some(path) = smollm2("q8_0") else { return };
    assert_same_bits(&path, 620, 49152);
}

/// The product of `weight` with every row of `table`.
fn product(device: &dyn Device, table: &Weight, weight: &Weight) -> Vec<f32> {
    product_in_blocks(device, table, weight, None)
}

fn product_in_blocks(device: &dyn Device, table: &Weight, weight: &Weight, blocks: Option<Vec<usize>>) -> Vec<f32> {
    let mut builder = Builder::default();
    let x = builder.push(OpKind::Embed(Embed::new(table.clone(), 1.0)));
    let parts = vec![Linear::new(weight.clone())];
    builder.push(OpKind::Matmul(Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual: None }));
    let program = builder.finish();
    let rows = table.rows;
    let mut sequences = Sequences::new(&program.cache, 1, rows, 0);
    let mut step = Step { logit_blocks: blocks, ..Step::default() };
    sequences.extend(&mut step, 0, &(0..rows as u32).map(Token).collect::<Vec<_>>(), rows);
    device.load(&program, &sequences.limits(rows, rows, CacheType::F16)).unwrap().run(&step).unwrap().to_vec()
}

fn weight(name: &str, dtype: DType, cols: usize, bytes: Vec<u8>) -> Weight {
    Weight { name: name.into(), dtype, rows: bytes.len() / dtype.row_bytes(cols), cols, matrices: vec![bytes.into()] }
}

/// Activations that int8 holds exactly leave no rounding for a misread bit or a saturated sum to hide behind.
#[test]
fn products_with_whole_bytes_are_exact_in_every_type() {
    const COLS: usize = 512;
    let mut rng = fastrand::Rng::with_seed(1);
    let devices: Vec<_> = devices(2).collect();
    for &dtype in DType::ALL {
        // Before codes above 127, a pair of activations may have to share the range of one.
        let most = if !dtype.is_float() && product::rounding(dtype).narrow { [64, 63] } else { [127, 127] };
        let mut x = [most.repeat(COLS / 2), most.map(|most: i8| -most).repeat(COLS / 2)].concat();
        x.extend((0..9 * COLS).map(|i| most[i % 2]).map(|most| rng.i8(-most..=most)));
        for block in x.chunks_mut(32) {
            (block[0], block[1]) = (127, 0);
        }
        let table = weight("x", DType::F32, COLS, x.iter().flat_map(|&x| f32::from(x).to_le_bytes()).collect());
        let mut bytes = quant::random(dtype, 70 * COLS, 1.0, &mut rng);
        // The first two rows have the greatest codes of the plain formats.
        if let DType::Q8_0 | DType::Q4_0 | DType::Q5_0 | DType::Q4_K | DType::Q5_K | DType::Q6_K = dtype {
            for (row, byte) in bytes.chunks_mut(dtype.row_bytes(COLS)).zip([0xff, 0x7f]) {
                let codes = if dtype == DType::Q6_K { 0..192 } else { 4..dtype.block_bytes() };
                for block in row.chunks_mut(dtype.block_bytes()) {
                    block[codes.clone()].fill(byte);
                }
            }
        }
        let weight = weight("w", dtype, COLS, bytes);
        let expected = product(&Reference::new(), &table, &weight);
        let bound = 1e-5 * 127.0 * (COLS as f32).sqrt();
        for device in &devices {
            for (found, expected) in product(device, &table, &weight).iter().zip(&expected) {
                let close = (found - expected).abs() <= bound + 1e-6 * expected.abs();
                assert!(close, "{dtype}, {}: {found} for {expected}", device.kernels.name);
            }
        }
    }
}

#[test]
fn equal_neighbours_do_not_saturate_the_greatest_codes() {
    let table = weight("x", DType::F32, 32, bytemuck::cast_slice(&[[3.0f32; 32], [-3.0; 32]]).to_vec());
    let weight = weight("w", DType::Q8_0, 32, [&half::f16::ONE.to_le_bytes()[..], &[127; 32]].concat());
    for device in devices(1) {
        for (found, x) in product(&device, &table, &weight).iter().zip([3.0, -3.0]) {
            assert!((found / (32.0 * 127.0 * x) - 1.0).abs() < 0.01, "{found}");
        }
    }
}

/// Checking a draft then gives the very tokens that decoding gives.
#[test]
fn a_rows_product_depends_on_neither_the_rows_beside_it_nor_the_kernel_set() {
    let mut rng = fastrand::Rng::with_seed(3);
    let devices: Vec<_> = devices(2).collect();
    for &dtype in DType::ALL {
        let cols = if dtype.is_float() { 333 } else { 288_usize.next_multiple_of(dtype.block_len()) };
        let x = quant::random(DType::F32, 17 * cols, 1.0, &mut rng);
        let w = weight("w", dtype, cols, quant::random(dtype, 70 * cols, 1.0, &mut rng));
        let mut first = None;
        for device in &devices {
            let of = |rows: usize| product(device, &weight("x", DType::F32, cols, x[..4 * rows * cols].to_vec()), &w);
            let all = of(17);
            assert!([1, 2, 4, 5, 7].into_iter().all(|rows| of(rows) == all[..rows * 70]), "{dtype}");
            let name = device.kernels.name;
            assert!(name == "portable" || *first.get_or_insert_with(|| all.clone()) == all, "{dtype}, {name}");
        }
    }
}

#[test]
fn the_blocks_of_logits_that_are_asked_for_keep_their_bits_and_the_others_are_left_out() {
    const LOGITS: usize = 5 * LOGIT_BLOCK + 3;
    let mut rng = fastrand::Rng::with_seed(4);
    let blocks = vec![0, 2, 3, 5];
    for device in devices(2) {
        for dtype in [DType::Q6_K, DType::BF16] {
            let x = weight("x", DType::F32, 256, quant::random(DType::F32, 3 * 256, 1.0, &mut rng));
            let w = weight("w", dtype, 256, quant::random(dtype, LOGITS * 256, 1.0, &mut rng));
            let mut expected = product(&device, &x, &w);
            for (index, logit) in expected.iter_mut().enumerate() {
                if !blocks.contains(&(index % LOGITS / LOGIT_BLOCK)) {
                    *logit = f32::NEG_INFINITY;
                }
            }
            assert!(product_in_blocks(&device, &x, &w, Some(blocks.clone())) == expected, "{dtype}");
        }
    }
}

#[test]
fn tied_embedding_reads_the_same_rows_from_its_panels() {
    let mut rng = fastrand::Rng::with_seed(2);
    for device in devices(1) {
        for &dtype in DType::ALL {
            let cols = if dtype.is_float() { 77 } else { 512 };
            let tied = weight("tied", dtype, cols, quant::random(dtype, 37 * cols, 1.0, &mut rng));
            let separate = Weight { name: "separate".into(), ..tied.clone() };
            assert!(product(&device, &tied, &tied) == product(&device, &separate, &tied), "{dtype}");
        }
    }
}

#[test]
fn a_second_load_of_a_program_shares_its_packed_weights() {
    let program = |name: &str| Model::new(&Gguf::open(&fixture(name)).unwrap()).unwrap().program;
    let pack =
        |program: &Program| shared::Weights::new(program, Default::default(), 4, &Threads::new(1).unwrap()).unwrap();
    let programs = [program("qwen3.gguf"), program("llama.gguf")];
    let loads = [&programs[0], &programs[0].clone(), &programs[1]].map(|program| {
        let weights = pack(program);
        let address = std::ptr::from_ref(weights.find(program.multiplied().next().unwrap()).unwrap().0);
        (weights, address)
    });
    assert!(loads[0].1 == loads[1].1 && loads[0].1 != loads[2].1);
}

#[test]
fn smollm2_at_f16_gives_the_log_probabilities_of_transformers() {
    #[derive(serde::Deserialize)]
    struct Prompt {
        tokens: Vec<Token>,
        positions: Vec<usize>,
        top_ids: Vec<Vec<usize>>,
        top_logprobs: Vec<Vec<f32>>,
    }

    let Some(path) = smollm2("f16") else { return };
    let json: serde_json::Value = serde_json::from_slice(&std::fs::read(fixture("smollm2.json")).unwrap()).unwrap();
    let prompts: Vec<Prompt> = serde_json::from_value(json["prompts"].clone()).unwrap();
    let mut trial = Trial::new(&Cpu::new(None).unwrap(), &path, 128, 16).unwrap();
    let mut worst = 0.0f32;
    for (prompt, feed) in prompts.iter().zip(Feed::ALL.into_iter().cycle()) {
        let found = trial.logprobs(&prompt.tokens, &prompt.positions, feed).unwrap();
        assert_eq!(found.len(), prompt.top_ids.len());
        for ((found, ids), expected) in found.iter().zip(&prompt.top_ids).zip(&prompt.top_logprobs) {
            for (&id, expected) in ids.iter().zip(expected) {
                assert!((found[id] - expected).abs() <= 0.05, "{feed:?}, token {id}: {} for {expected}", found[id]);
                worst = worst.max((found[id] - expected).abs());
            }
        }
    }
    println!("the greatest difference is {worst}");
}

#[test]
fn weights_give_the_same_bits_wherever_they_are_kept() {
    use crate::backend::residency::Residency;

    let in_file = Residency { experts_in_file: true, largest_table: 0, ..Residency::default() };
    let copied = Residency { copies_tables: true, ..Residency::default() };
    for device in devices(2) {
        for name in ["gpt-oss", "qwen3next", "gemma4"] {
            let logits = |residency| {
                // A file that is opened anew shares no pack with another.
                let program = crate::testing::test_program(name);
                let mut sequences = Sequences::new(&program.cache, 1, 40, 0);
                let limits = Limits { residency, ..sequences.limits(40, 3, CacheType::F16) };
                let mut step = Step::default();
                sequences.extend(&mut step, 0, &(300..340).map(Token).collect::<Vec<_>>(), 3);
                device.load(&program, &limits).unwrap().run(&step).unwrap().to_vec()
            };
            let expected = logits(Residency::default());
            assert!(logits(in_file) == expected && logits(copied) == expected, "{name}");
        }
    }
}

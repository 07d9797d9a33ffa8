use super::*;
use crate::Token;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::check::model::{Feed, Trial};
use crate::program::{Builder, CacheType, Embed, Linear, Matmul, OpKind, Step, Weight};
use crate::quant::{self, DType};
use crate::testing::{assert_kernels_match, assert_models_match, fixture};

fn devices(threads: usize) -> impl Iterator<Item = Cpu> {
    Kernels::available().into_iter().map(move |kernels| {
        println!("{} kernels", kernels.name);
        Cpu::with(kernels, threads).unwrap()
    })
}

#[test]
fn every_kernel_set_matches_the_reference() {
    devices(3).for_each(|device| assert_kernels_match(&device));
}

#[test]
fn every_kernel_set_runs_every_model() {
    devices(2).for_each(|device| assert_models_match(&device));
}

#[test]
fn thread_count_does_not_change_a_bit() {
    let tokens: Vec<_> = (0..700).map(|i| Token(i * 37 % 768)).collect();
    for model in ["gpt-oss.gguf", "qwen3next.gguf", "mamba.gguf"] {
        let [one, five] = [1, 5].map(|threads| {
            let mut trial = Trial::new(&devices(threads).next().unwrap(), &fixture(model), tokens.len(), 3).unwrap();
            trial.logprobs(&tokens, &[0, 682, 699], Feed::OddChunks).unwrap()
        });
        assert!(one == five, "{model}");
    }
}

/// The product of `weight` with every row of `table`.
fn product(device: &dyn Device, table: &Weight, weight: &Weight) -> Vec<f32> {
    let mut builder = Builder::default();
    let x = builder.push(OpKind::Embed(Embed { table: table.clone(), scale: 1.0 }));
    let parts = vec![Linear { weight: weight.clone(), bias: None }];
    builder.push(OpKind::Matmul(Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual: None }));
    let (program, rows) = (builder.finish(), table.rows);
    let (mut sequences, mut step) = (Sequences::new(&program.cache, 1, rows, 0), Step::default());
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
    let mut x = [[127.0f32; COLS], [-127.0; COLS]].concat();
    x.extend((0..3 * COLS).map(|i| if i % 32 == 0 { 127.0 } else { f32::from(rng.i8(-127..)) }));
    let table = weight("x", DType::F32, COLS, bytemuck::cast_slice(&x).to_vec());
    let devices: Vec<_> = devices(2).collect();
    for &dtype in DType::ALL {
        let mut bytes = quant::random(dtype, 70 * COLS, 1.0, &mut rng);
        // The first two rows have the greatest codes of the plain formats.
        if let DType::Q8_0 | DType::Q4_0 | DType::Q5_0 | DType::Q4_K | DType::Q5_K | DType::Q6_K = dtype {
            for (row, byte) in bytes.chunks_mut(dtype.row_bytes(COLS)).zip([0xff, 0x7f]) {
                let codes = if dtype == DType::Q6_K { 0..192 } else { 4..dtype.block_bytes() };
                row.chunks_mut(dtype.block_bytes()).for_each(|block| block[codes.clone()].fill(byte));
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

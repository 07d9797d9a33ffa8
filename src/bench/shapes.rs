//! Kernels at sizes that the user gives: in words, or as a model.

use super::kernels::{self, Kernel};
use crate::check::excerpt::{Excerpt, excerpts};
use crate::error::{Context, Result, bail, ensure};
use crate::program::{CacheType, KvLayer, MAX_EXPERTS, MAX_STATE_DIM, MAX_TOP_K, OpKind, Program, Rows};
use crate::quant::DType;

const FORMS: &str = "write one such as \"matmul Q4_K 14336x4096\", \"experts Q4_K 8 of 128, 768x2048\", \
                     \"attend 32/8x128 F16\" or \"scan deltanet 32x128x128\"";
const MOST_SIDE: usize = 1 << 19;
const MOST_WEIGHTS: usize = 1 << 32;

/// The steps to time each op in.
pub struct Batches {
    pub rows: Vec<usize>,
    /// These two are for attention.
    pub depths: Vec<usize>,
    pub sequences: Vec<usize>,
}

impl Batches {
    /// Sequences, rows and depth.
    fn of_attention(&self) -> Vec<[usize; 3]> {
        let mut all = Vec::new();
        for &rows in &self.rows {
            for &depth in &self.depths {
                all.extend(self.sequences.iter().map(|&sequences| [sequences, rows, depth]));
            }
        }
        all
    }
}

fn sizes<const N: usize>(words: &[&str]) -> Result<[usize; N]> {
    let size = |word: &str| word.parse().ok().filter(|size| (1..=MOST_SIDE).contains(size));
    let sizes: Option<Vec<usize>> = words.iter().flat_map(|word| word.split(['x', '/'])).map(size).collect();
    sizes
        .and_then(|sizes| sizes.try_into().ok())
        .context(|| format!("it needs {N} sizes from 1 to {MOST_SIDE}: {FORMS}"))
}

fn dtype(name: &str) -> Result<DType> {
    let names = || DType::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ");
    let found = DType::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name));
    found.copied().context(|| format!("there is no type {name:?}: use one of {}", names()))
}

fn ensure_matrices(dtype: DType, count: usize, rows: usize, cols: usize) -> Result<()> {
    let block = dtype.block_len();
    ensure!(cols.is_multiple_of(block), "a row of {dtype} has a multiple of {block} columns, not {cols}");
    ensure!(count * rows * cols <= MOST_WEIGHTS, "it has more than {MOST_WEIGHTS} weights");
    Ok(())
}

/// A shape is written as `--list` shows it, up to its rows.
pub fn parse(shape: &str, batches: &Batches) -> Result<Vec<Kernel>> {
    let lower = shape.to_ascii_lowercase();
    let words: Vec<&str> = lower.split([' ', ',']).filter(|word| !word.is_empty()).collect();
    let each_rows = |kernel: &dyn Fn(usize) -> Kernel| batches.rows.iter().map(|&rows| kernel(rows)).collect();
    Ok(match words[..] {
        ["matmul", name, size] => {
            let dtype = dtype(name)?;
            let [outputs, inputs] = sizes(&[size])?;
            ensure_matrices(dtype, 1, outputs, inputs)?;
            each_rows(&|rows| kernels::matmul(dtype, rows, [outputs, inputs], false))
        }
        ["experts", name, top_k, "of", count, size] => {
            let dtype = dtype(name)?;
            let [top_k, count, hidden, width] = sizes(&[top_k, count, size])?;
            ensure!(count <= MAX_EXPERTS, "there are at most {MAX_EXPERTS} experts");
            ensure!(top_k <= count.min(MAX_TOP_K), "a token uses at most {} of the experts", count.min(MAX_TOP_K));
            ensure_matrices(dtype, 3 * count, hidden, width)?;
            ensure_matrices(dtype, 3 * count, width, hidden)?;
            each_rows(&|rows| kernels::experts(dtype, rows, [top_k, count], [hidden, width]))
        }
        ["attend", size] | ["attend", size, _] => {
            let cache = words.get(2).map_or(Ok(DType::F16), |name| dtype(name))?;
            ensure!(CacheType::DTYPES.contains(&cache), "the cache types are F16, BF16, Q8_0 and Q4_0");
            let [heads, kv_heads, dim] = sizes(&[size])?;
            ensure!(
                heads <= 1024 && heads.is_multiple_of(kv_heads),
                "the heads are a multiple of the KV heads, up to 1024"
            );
            let unit = cache.block_len().max(16);
            let most = KvLayer::MAX_HEAD_DIM;
            ensure!(dim.is_multiple_of(unit) && dim <= most, "a head's size is a multiple of {unit}, up to {most}");
            let types = CacheType { k: cache, v: cache };
            let kernel = |[sequences, rows, depth]: [usize; 3]| {
                kernels::attend([heads, kv_heads, dim], sequences, rows, depth, types)
            };
            batches.of_attention().into_iter().map(kernel).collect()
        }
        ["scan", name, size] => {
            let name = ["mamba", "mamba2", "deltanet"].into_iter().find(|&known| known == name);
            let name = name.context(|| "the scans are mamba, mamba2 and deltanet")?;
            let [heads, head_dim, state_dim] = sizes(&[size])?;
            let is_modelled = state_dim.is_multiple_of(16) && state_dim <= MAX_STATE_DIM;
            ensure!(is_modelled, "a state's size is a multiple of 16, up to {MAX_STATE_DIM}");
            ensure!(name != "mamba" || head_dim == 1, "the heads of mamba have a size of 1");
            ensure!(heads * head_dim <= 1 << 15, "the heads together are at most 32768 wide");
            each_rows(&|rows| kernels::scan(name, rows, [heads, head_dim, state_dim, 1]))
        }
        _ => bail!("it is not a shape: {FORMS}"),
    })
}

/// Each distinct op of a model. Its head, which runs only on the rows whose logits are wanted, gets at most 8.
pub fn of_model(program: &Program, batches: &Batches, cache_type: CacheType) -> Vec<Kernel> {
    let mut all: Vec<Kernel> = Vec::new();
    for whole in excerpts(program) {
        for count in 1..=whole.ops.len() {
            let mut excerpt = whole.clone();
            excerpt.ops.truncate(count);
            let is_head = program.rows(&excerpt.ops[count - 1]) == Rows::Outputs;
            for kernel in of_excerpt(&excerpt, batches, cache_type, if is_head { 8 } else { usize::MAX }) {
                if all.iter().all(|known| known.name != kernel.name) {
                    all.push(kernel);
                }
            }
        }
    }
    all
}

fn of_excerpt(excerpt: &Excerpt, batches: &Batches, cache_type: CacheType, most_rows: usize) -> Vec<Kernel> {
    let attends = matches!(excerpt.last(), OpKind::Attend(_));
    let steps = if attends { batches.of_attention() } else { batches.rows.iter().map(|&rows| [1, rows, 1]).collect() };
    let kernel = |[sequences, rows, depth]: [usize; 3]| {
        let mut name = excerpt.name();
        if attends {
            name += &format!(" {}, {sequences} at depth {depth}", cache_type.k);
        }
        let excerpt = excerpt.clone();
        let mut kernel = Kernel::new(name, rows.min(most_rows), [], move |r, []| excerpt.copy_into(r));
        kernel.sequences = sequences;
        kernel.depth = depth;
        kernel.cache_type = cache_type;
        kernel
    };
    steps.into_iter().map(kernel).collect()
}

//! What ptxsim counts at real layer shapes. With `--nocapture`, the tests print the figures of docs/cuda.md.

use std::collections::HashSet;
use std::ffi::{CStr, c_char};

use serde::Deserialize;

use super::{simulated, simulator, with_shapes};
use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device};
use crate::bench::kernels;
use crate::check::random::Random;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::*;
use crate::quant::DType;
use crate::synth::Preset;

const MULTIPROCESSORS: u64 = 132;
pub const SECTOR: u64 = 32;

/// A line of ptxsim's log: a kernel that ran, or a call of the driver.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Line {
    call: String,
    pub name: String,
    allocation: u64,
    pub bytes: u64,
    reserved: u64,
    pub module: usize,
    pub blocks: u64,
    pub threads: u64,
    pub dependent: bool,
    pub instructions: u64,
    busy_lanes: u64,
    pub mma: u64,
    prefetches: u64,
    shared_requests: u64,
    bank_conflicts: u64,
    traffic: Vec<Traffic>,
}

#[derive(Debug, Deserialize)]
pub struct Traffic {
    allocation: u64,
    write: bool,
    pub bytes: u64,
    wide_bytes: u64,
    sectors: u64,
    pub distinct_sectors: u64,
}

impl Line {
    /// The reads of the allocations that a kernel streams through: its matrices, or the cache.
    pub fn streams(&self) -> impl Iterator<Item = &Traffic> {
        self.traffic.iter().filter(|traffic| !traffic.write && traffic.distinct_sectors * SECTOR >= 1 << 20)
    }
}

/// Counts what `work` does in this thread's context.
pub fn count(work: impl FnOnce()) -> Vec<Line> {
    // SAFETY: ptxsim has these two entry points with these types, and the text lasts until this thread's next call.
    let log = unsafe {
        let start: extern "C" fn() -> u32 =
            std::mem::transmute(libc::dlsym(simulator(), c"ptxsimStartCounting".as_ptr()));
        let stop: extern "C" fn(*mut *const c_char) -> u32 =
            std::mem::transmute(libc::dlsym(simulator(), c"ptxsimStopCounting".as_ptr()));
        let mut text = std::ptr::null();
        assert_eq!(start(), 0);
        work();
        assert_eq!(stop(&mut text), 0);
        CStr::from_ptr(text).to_string_lossy().into_owned()
    };
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn count_step(backend: &mut dyn Backend, step: &Step) -> Vec<Line> {
    count(|| _ = backend.run(step).unwrap())
}

pub fn calls<'a>(lines: &'a [Line], call: &'a str) -> impl Iterator<Item = &'a Line> + Clone {
    lines.iter().filter(move |line| line.call == call)
}

pub fn named<'a>(lines: &'a [Line], name: &str) -> &'a Line {
    lines.iter().find(|line| line.name == name).unwrap_or_else(|| panic!("{name} did not run"))
}

pub fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole as f64
}

/// One layer of a real model with a small vocabulary, loaded for steps of 512 rows, decodes a token at depth 1000.
/// `wide` is the share of its blocks' bytes that the four low bits of their codes take.
fn assert_decode_counts(preset: Preset, mix: &str, launches: usize, wide: f64) {
    let mut shape = preset.shape();
    let file = tempfile::NamedTempFile::new().unwrap();
    (shape.layers, shape.vocabulary) = (1, 2048);
    shape.write(mix.parse().unwrap(), file.path()).unwrap();
    let program = Model::new(&Gguf::open(file.path()).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 1000, 0);
    let mut step = Step { wants: vec![Want::Shortlist(1)], ..Step::default() };
    let limits = sequences.limits(512, 1, CacheType::F16);
    let device = simulated();
    let mut backend = None;
    let loading = count(|| backend = Some(device.load(&program, &limits).unwrap()));
    sequences.rewind(0, 999);
    sequences.extend(&mut step, 0, &[Token(7)], 1);
    let lines = count_step(&mut *backend.unwrap(), &step);

    assert_eq!(["graph", "wait", "allocate", "pin"].map(|call| calls(&lines, call).count()), [1, 1, 0, 0]);
    assert_eq!(calls(&lines, "download").map(|line| line.bytes).collect::<Vec<_>>(), [516]);
    let kernels = calls(&lines, "kernel");
    let outside = ["embed", "gather_rows", "find_maxima", "pick_runs"];
    let in_layer = kernels.clone().filter(|line| !outside.contains(&line.name.as_str())).count() - 1;
    assert!(in_layer == launches && in_layer <= 8, "{:?}", kernels.map(|line| &line.name).collect::<Vec<_>>());

    let products = program.ops.iter().filter(|op| matches!(op.kind, OpKind::Matmul(_)));
    let weights: usize = products.flat_map(|op| op.kind.weights()).map(Weight::bytes).sum();
    let needed = weights + 1000 * program.cache.page_bytes(0, CacheType::F16) / PAGE_CELLS;
    // A sector that two kernels touch counts twice.
    let touched =
        ratio(kernels.clone().flat_map(|line| &line.traffic).map(|t| SECTOR * t.distinct_sectors).sum(), needed as u64);
    assert!((1.0..=1.05).contains(&touched), "{touched}");

    let matvecs = kernels.filter(|line| line.name.starts_with("matvec"));
    let total = |of: fn(&Traffic) -> u64| matvecs.clone().flat_map(Line::streams).map(of).sum::<u64>();
    let sectors = total(|t| t.sectors);
    let bytes = total(|t| t.bytes);
    assert!(
        bytes == SECTOR * total(|t| t.distinct_sectors) && bytes >= weights as u64,
        "a weight is read twice, or not at all"
    );
    let efficiency = ratio(bytes, SECTOR * sectors);
    let in_wide_loads = ratio(total(|t| t.wide_bytes), bytes);
    assert!(efficiency >= 0.9 && in_wide_loads >= wide, "{efficiency}, {in_wide_loads}");
    let lanes =
        ratio(matvecs.clone().map(|line| line.busy_lanes).sum(), matvecs.clone().map(|line| line.instructions).sum());
    assert!(lanes >= 30.0, "{lanes}");
    let blocks = matvecs.map(|line| line.blocks).min().unwrap();
    assert!(blocks >= MULTIPROCESSORS);

    // Placement counts on the sizes that the device gives. The rest is scratch memory and the norms' weights.
    let reserved = |line: &Line| device.allocation_bytes(line.bytes) == line.reserved;
    assert!(calls(&loading, "allocate").all(reserved));
    let matrices: HashSet<u64> = calls(&lines, "kernel")
        .filter(|line| line.name.starts_with("matvec"))
        .flat_map(Line::streams)
        .map(|traffic| traffic.allocation)
        .chain(named(&lines, "embed").traffic.iter().filter(|traffic| !traffic.write).map(|traffic| traffic.allocation))
        .collect();
    let large = calls(&loading, "allocate").filter(|line| matrices.contains(&line.allocation) && line.bytes >= 1 << 20);
    assert_eq!(large.map(|line| line.reserved).sum::<u64>(), device.weight_bytes(&program));
    let allocated: u64 = calls(&loading, "allocate").map(|line| line.reserved).sum();
    let spare = (allocated - crate::placement::weight_bytes(&program) - limits.pool_bytes(&program.cache)) >> 20;
    assert!(spare < 150, "{spare} MiB");
    println!(
        "{preset:?} {mix}: {in_layer} launches a layer, {touched:.3} times the bytes needed, sectors {efficiency:.3} full, \
         {in_wide_loads:.3} in 16-byte loads, {lanes:.1} busy lanes, at least {blocks} blocks, {spare} MiB beyond weights and cache"
    );
}

#[test]
fn llama_2_7b_decodes_within_its_counts() {
    assert_decode_counts(Preset::Llama2_7b, "q4_0", 5, 0.87);
}

#[test]
fn llama_3_8b_decodes_within_its_counts() {
    assert_decode_counts(Preset::Llama3_8b, "q4_k_m", 5, 0.76);
}

#[test]
fn gemma_3_4b_decodes_within_its_counts() {
    assert_decode_counts(Preset::Gemma3_4b, "q4_k_m", 7, 0.75);
}

#[test]
fn drafts_take_no_more_launches_and_no_new_graph_at_any_depth() {
    let program = crate::testing::test_program("quantised/llama-q4_k_m");
    let mut sequences = Sequences::new(&program.cache, 1, 600, 0);
    let mut backend = simulated().load(&program, &sequences.limits(8, 8, CacheType::F16)).unwrap();
    let mut calls_at = |depth: usize, rows: usize| {
        let mut step = Step::default();
        sequences.rewind(0, depth);
        sequences.extend(&mut step, 0, &vec![Token(1); rows], rows);
        let lines = count_step(&mut *backend, &step);
        ["kernel", "instantiate"].map(|call| calls(&lines, call).count())
    };
    let launches = calls_at(0, 1)[0];
    for rows in [2, 5, 8] {
        assert_eq!(calls_at(0, rows)[0], launches, "{rows} rows");
        assert_eq!(calls_at(500, rows), [launches, 0], "{rows} rows");
    }
}

#[test]
fn past_the_indexers_budget_attention_reads_no_more_cells() {
    let mut shape = Preset::Qwen38FlashNext.shape();
    shape.layers = 4;
    shape.vocabulary = 300;
    shape.width = 32;
    shape.hidden = 32;
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write("q8_0".parse().unwrap(), file.path()).unwrap();
    let program = Model::new(&Gguf::open(file.path()).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 32_768, 0);
    let limits = sequences.limits(1, 1, CacheType::F16);
    let mut backend = simulated().load(&program, &limits).unwrap();
    crate::check::random::fill_pools(&mut *backend, &program, &limits, 17).unwrap();
    for cells in [1024, 2048, 8192, 32_768] {
        let mut step = Step::default();
        sequences.rewind(0, cells - 1);
        sequences.extend(&mut step, 0, &[Token(7)], 1);
        let lines = count_step(&mut *backend, &step);
        let read = |kernel| named(&lines, kernel).traffic.iter().filter(|traffic| !traffic.write);
        let of_cache = read("attend_sparse").max_by_key(|traffic| traffic.distinct_sectors).unwrap();
        // Two heads of keys and values, of 256 f16 each.
        let expected = cells.min(2048) as u64 * 2 * 2 * 256 * 2;
        assert_eq!([of_cache.bytes, SECTOR * of_cache.distinct_sectors], [expected; 2], "{cells} cells");
        let scored: u64 = read("score_blocks").map(|traffic| SECTOR * traffic.distinct_sectors).sum();
        println!("{cells} cells: attention reads {} KiB, and the indexer {} KiB", expected >> 10, scored >> 10);
    }
}

#[test]
fn eight_rows_share_one_read_of_the_weights() {
    let (lines, _) = count_kernel("matmul Q4_K 4096x4096, rows 8");
    let weights = named(&lines, "matvec").streams().next().unwrap();
    assert_eq!(weights.bytes, SECTOR * weights.distinct_sectors);
}

/// One run of the kernel that `segno bench kernels` has under this name, with the bytes that it must move.
fn count_kernel(name: &str) -> (Vec<Line>, f64) {
    let kernel =
        kernels::all().into_iter().find(|kernel| kernel.name == name).unwrap_or_else(|| panic!("no kernel is {name}"));
    let (program, step, limits, [op, _]) = kernel.program(1);
    let work = crate::bench::Work::of(&program.ops[op], &program, &step, limits.cache_type);
    (count_step(&mut *simulated().load(&program, &limits).unwrap(), &step), work.bytes)
}

pub fn assert_free_of_conflicts(line: &Line, what: &str) {
    let Line { name, blocks, mma, shared_requests, bank_conflicts, .. } = line;
    println!(
        "{what}: {name} has {blocks} blocks, {mma} mma, {shared_requests} shared requests, {bank_conflicts} bank conflicts"
    );
    assert!(*mma > 0 && *shared_requests > 0 && *bank_conflicts == 0, "{what}: {name}");
}

#[test]
fn long_decode_attention_fills_the_card_and_reads_the_cache_once() {
    let name = "attend 32/8x128 F16, 1 at depth 32000, rows 1";
    let (lines, needed) = count_kernel(name);
    let attend = named(&lines, "attend_decode");
    assert_free_of_conflicts(attend, name);
    let cache = attend.streams().next().unwrap();
    let requested = (SECTOR * cache.sectors) as f64 / needed;
    println!("{name}: {requested:.4} times the bytes needed");
    assert!(attend.blocks >= MULTIPROCESSORS && (0.99..1.01).contains(&requested));
    assert!(cache.wide_bytes == cache.bytes && cache.bytes == SECTOR * cache.sectors);
}

#[test]
fn prefill_is_free_of_bank_conflicts() {
    for (name, kernel) in [
        ("attend 32/8x128 F16, 1 at depth 0, rows 512", "attend"),
        ("matmul Q4_K 4096x4096, rows 16", "skinny"),
        ("matmul Q4_K 14336x4096, rows 64", "gemm"),
    ] {
        assert_free_of_conflicts(named(&count_kernel(name).0, kernel), name);
    }
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::F32) {
        let mut random = Random::new(0);
        let x = random.input(1024);
        let parts = vec![random.linear(dtype, 1, 128, 1024, false)];
        random.ops.push(OpKind::Matmul(Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual: None }));
        let program = random.ops.finish();
        let mut sequences = Sequences::new(&program.cache, 1, 64, 0);
        let mut step = Step::default();
        sequences.extend(&mut step, 0, &[Token(1); 64], 64);
        let mut backend = simulated().load(&program, &sequences.limits(64, 64, CacheType::F16)).unwrap();
        assert_free_of_conflicts(named(&count_step(&mut *backend, &step), "gemm"), dtype.name());
    }
}

#[test]
fn decoding_needs_no_new_graph_after_a_prefill_or_at_any_depth() {
    let program = Model::new(&Gguf::open(&crate::testing::fixture("llama.gguf")).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 600, 0);
    let device = with_shapes("ahead_kib=2048");
    let mut backend = device.load(&program, &sequences.limits(9, 1, CacheType::F16)).unwrap();
    for (depth, rows, captures) in [(0, 9, 1), (9, 1, 0), (500, 1, 0)] {
        let mut step = Step::default();
        sequences.rewind(0, depth);
        sequences.extend(&mut step, 0, &vec![Token(1); rows], 1);
        let lines = count_step(&mut *backend, &step);
        assert_eq!(calls(&lines, "instantiate").count(), captures, "at depth {depth}");
        assert!(lines.iter().any(|line| line.prefetches > 0));
    }
}

#[test]
fn a_graph_in_use_outlasts_a_flood_of_other_shapes() {
    let mut random = Random::new(0);
    random.input(32);
    let program = random.ops.finish();
    let mut sequences = Sequences::new(&program.cache, 9, 8, 0);
    let mut backend = simulated().load(&program, &sequences.limits(72, 9, CacheType::F16)).unwrap();
    let mut captures = |spans: usize, rows: usize| {
        let mut step = Step::default();
        for sequence in 0..spans {
            sequences.rewind(sequence, 0);
            sequences.extend(&mut step, sequence, &vec![Token(1); rows], 1);
        }
        calls(&count_step(&mut *backend, &step), "instantiate").count()
    };
    captures(1, 1);
    let mut made = 0;
    for spans in 2..=9 {
        for rows in 1..=8 {
            made += captures(spans, rows);
            assert_eq!(captures(1, 1), 0, "after {made} other graphs");
        }
    }
    assert!(made >= crate::backend::cuda::graphs::MAX_GRAPHS);
    assert_eq!(captures(2, 2), 1, "the graph that went unused for longest is gone");
}

#[test]
fn placement_is_told_of_the_arena_for_rewinding() {
    let device = simulated();
    for (name, is_recurrent) in [("qwen35", true), ("llama", false)] {
        let program = crate::testing::test_program(name);
        let limits = Sequences::new(&program.cache, 1, 64, 0).limits(64, 4, CacheType::F16);
        let loading = count(|| _ = device.load(&program, &limits).unwrap());
        let told = device.rewind_bytes(&program, &limits);
        assert_eq!(calls(&loading, "allocate").any(|line| line.reserved == told), is_recurrent, "{name}: {told}");
    }
}

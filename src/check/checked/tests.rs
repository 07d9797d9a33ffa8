use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;
use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::backend::tuning::{Setting, TrialStep};
use crate::backend::{Results, Ticket};
use crate::program::{OpKind, PageId, Step};
use crate::quant::DType;
use crate::testing::faulty::Faulty;
use crate::testing::test_program;

fn load(device: &dyn Device, program: &Program, cache_type: CacheType) -> Result<()> {
    device.load(program, &Sequences::new(&program.cache, 1, 8, 0).limits(8, 1, cache_type)).map(drop)
}

#[test]
fn a_later_start_runs_only_the_cases_that_are_new() {
    let folder = tempfile::tempdir().unwrap();
    let loads = |model: &str, cache_type| {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        let device = Faulty::new(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
        let device = CheckedDevice::with(Box::new(device), Some(Size::Small), Some(folder.path()));
        load(&device, &test_program(model), cache_type).unwrap();
        count.load(Ordering::Relaxed) - 1
    };
    assert!(loads("llama", CacheType::F16) >= 7);
    assert_eq!(loads("llama", CacheType::F16), 0);
    assert_eq!(loads("llama", CacheType { k: DType::Q8_0, v: DType::F16 }), 1);
    assert!(loads("mamba", CacheType::F16) > 0);
}

fn scale_products(program: &mut Program, factor: f32) {
    for op in &mut program.ops {
        if let OpKind::Matmul(op) = &mut op.kind {
            op.scale *= factor;
        }
    }
}

#[test]
fn a_failure_is_named_and_never_remembered_as_a_pass() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let device = Faulty::new(|program| scale_products(program, 1.1));
        let device = CheckedDevice::with(Box::new(device), Some(Size::Small), Some(folder.path()));
        let error = load(&device, &test_program("llama"), CacheType::F16).unwrap_err().to_string();
        assert!(error.contains("fails the self-test in matmul"), "{error}");
    }
}

/// The CPU with one setting. A candidate is `NAME:MICROSECONDS:FACTOR`, where the factor spoils every product.
#[derive(Clone)]
struct Tunable {
    info: DeviceInfo,
    candidates: &'static [&'static str],
    chosen: String,
}

struct Timed(Box<dyn Backend>, Duration);

impl Device for Tunable {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let [_, time, factor] = self.chosen.split(':').collect::<Vec<_>>()[..] else { bail!("it does not compile") };
        let mut program = program.clone();
        scale_products(&mut program, factor.parse().unwrap());
        let backend = DeviceId::Cpu.open(Some(1))?.load(&program, limits)?;
        Ok(Box::new(Timed(backend, Duration::from_micros(time.parse().unwrap()))))
    }

    fn tuning(&self) -> Tuning {
        [("way", &self.chosen)].into_iter().collect()
    }

    fn settings(&self, _: bool) -> Vec<Setting> {
        let candidates = self.candidates.iter().map(|name| name.to_string()).collect();
        vec![Setting {
            name: "way",
            candidates,
            trials: vec![TrialStep::DECODE, TrialStep::prefill(9)],
            same_bits: false,
        }]
    }

    fn tuned(&self, tuning: &Tuning) -> Result<Box<dyn Device>> {
        Ok(Box::new(Self { chosen: tuning.get("way").unwrap().into(), ..self.clone() }))
    }
}

impl Backend for Timed {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.0.submit(step)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        self.0.wait(ticket)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.0.copy_page(group, from, to)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.0.read_pages(group, pages, out)
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.0.write_pages(group, pages, data)
    }

    fn profile(&mut self, _: &Step, _: &[usize]) -> Result<Vec<Duration>> {
        Ok(vec![self.1])
    }
}

fn tunable(candidates: &'static [&'static str], cache: Option<&Path>) -> CheckedDevice {
    let info = DeviceInfo { id: "card".into(), description: String::new(), hardware: true };
    let device = Tunable { info, candidates, chosen: candidates[0].into() };
    CheckedDevice::with(Box::new(device), Some(Size::Small), cache)
}

#[test]
fn the_fastest_candidate_with_the_plain_results_wins_and_is_remembered() {
    const CANDIDATES: &[&str] = &["plain:1000:1", "wrong:10:2", "nan:10:NaN", "broken", "fast:900:1", "slow:1200:1"];
    for model in ["llama", "qwen3next"] {
        let folder = tempfile::tempdir().unwrap();
        let program = test_program(model);
        let (tuning, outcomes) = tunable(CANDIDATES, Some(folder.path())).tune(&program, SAMPLE_LAYERS).unwrap();
        assert_eq!(tuning.get("way"), Some("fast:900:1"));
        let said = |at: usize| outcomes[at].result.as_ref().map_or_else(ToString::to_string, ToString::to_string);
        assert_eq!(said(5), "decode: 1200.0 µs, prefill of 9: 1200.0 µs");
        assert!(said(1).contains("differ") && said(2).contains("differ") && said(3).contains("does not compile"));
        // The same kernels give the same bits, so no trial has disturbed another's cache.
        assert_eq!(outcomes[4].result.as_ref().unwrap().difference, 0.0);

        let later = tunable(CANDIDATES, Some(folder.path()));
        load(&later, &program, CacheType::F16).unwrap();
        assert_eq!(later.tuning(), tuning);
    }
}

#[test]
fn a_gain_within_the_noise_does_not_displace_the_plain_candidate() {
    let (tuning, _) = tunable(&["plain:1000:1", "close:995:1"], None).tune(&test_program("llama"), 1).unwrap();
    assert_eq!(tuning.get("way"), Some("plain:1000:1"));
}

#[test]
fn a_winner_whose_fault_is_too_small_to_compare_fails_the_self_test() {
    let (tuning, outcomes) = tunable(&["plain:1000:1", "off:10:1.01"], None).tune(&test_program("llama"), 1).unwrap();
    assert!(outcomes[1].result.is_ok());
    assert_eq!(tuning.get("way"), Some("plain:1000:1"));
}

#[test]
fn a_start_tunes_a_large_model_unless_the_device_is_slow() {
    let mut shape = crate::synth::Preset::Llama32_1b.shape();
    shape.layers = 2;
    shape.vocabulary = 300;
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write("q4_0".parse().unwrap(), file.path()).unwrap();
    let large = crate::models::Model::new(&crate::gguf::Gguf::open(file.path()).unwrap()).unwrap().program;
    let chosen = |candidates, program| tunable(candidates, None).choose_tuning(program).to_string();
    assert_eq!(chosen(&["plain:90000:1", "fast:80000:1"], &large), "way=fast:80000:1");
    assert_eq!(chosen(&["plain:900000:1", "fast:80000:1"], &large), "way=plain:900000:1");
    assert_eq!(chosen(&["plain:90000:1", "fast:80000:1"], &test_program("llama")), "way=plain:90000:1");
}

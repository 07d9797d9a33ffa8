//! A device that is tuned for each program, and must pass the self-test for it, before it loads it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::memo::Memo;
use super::self_test::{self, Size};
use super::tuner::{Outcome, SAMPLE_LAYERS, Tuner};
use crate::backend::expert_cache::{ExpertCache, Link};
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::error::{Error, Result, bail};
use crate::program::{CacheType, Program};

const SIZE_VARIABLE: &str = "SEGNO_SELF_TEST";
/// A smaller model's steps are too short for the choice of kernels to matter.
const TUNED_BYTES: usize = 64 << 20;

pub struct CheckedDevice {
    device: Box<dyn Device>,
    /// None if the user has switched the self-test off.
    size: Option<Size>,
    memo: Memo,
    /// That of the program that was loaded last.
    tuning: Mutex<Tuning>,
}

/// The size of self-test that the user names, or else the one that suits the device.
pub fn self_test_size(device: &dyn Device) -> Result<Option<Size>> {
    Ok(match std::env::var(SIZE_VARIABLE).unwrap_or_default().as_str() {
        "" if device.info().hardware && !device.is_host() => Some(Size::Full),
        "" | "small" => Some(Size::Small),
        "full" => Some(Size::Full),
        "off" => None,
        other => bail!("{SIZE_VARIABLE} is {other:?}: use full, small or off"),
    })
}

/// Programs with the same matrices and heads are tuned alike.
fn tuning_key(program: &Program) -> String {
    let matrices = program.multiplied().map(|weight| format!("{weight:?}"));
    let layers = program.cache.layers.iter().map(|layer| format!("{layer:?}"));
    format!("tuning {:?}", matrices.chain(layers).collect::<BTreeSet<_>>())
}

fn failure(device: &str, case: &str, cause: &Error) -> Error {
    let remedy = format_args!("use another --device, or {SIZE_VARIABLE}=off at your own risk");
    Error::new(cause.kind(), format_args!("{device} fails the self-test in {case} ({cause}): {remedy}"))
}

impl CheckedDevice {
    pub fn new(device: Box<dyn Device>) -> Result<Self> {
        let size = self_test_size(&*device)?;
        Ok(Self::with(device, size, crate::folders::cache().as_deref()))
    }

    pub(super) fn with(device: Box<dyn Device>, size: Option<Size>, cache: Option<&Path>) -> Self {
        Self { memo: Memo::open(cache, &*device), tuning: Mutex::new(device.tuning()), size, device }
    }

    /// Whether the device can run a program at all, which is asked before the cache's types are known.
    pub fn self_test(&self, program: &Program) -> Result<()> {
        self.passing(self.device.tuning(), program, CacheType::F16).map(drop)
    }

    /// Tries every candidate on at most `layers` layers, however long that takes. Later starts use the winners.
    pub fn tune(&self, program: &Program, layers: usize) -> Result<(Tuning, Vec<Outcome>)> {
        let settings = self.device.settings(true);
        if settings.is_empty() {
            bail!("{} has nothing to choose: it has one set of kernels, or a variable fixes them", self.info().id);
        }
        let (winners, outcomes) = Tuner::new(&*self.device, &settings, program, layers).run()?;
        let tuning = self.passing(winners, program, CacheType::F16)?;
        self.memo.remember(&tuning_key(program), &tuning.to_string());
        Ok((tuning, outcomes))
    }

    /// What is remembered, or else measured now, or else the device's own.
    fn choose_tuning(&self, program: &Program) -> Tuning {
        let is_open = !self.device.settings(true).is_empty();
        let known = self.memo.recall(&tuning_key(program)).filter(|_| is_open);
        if let Some(tuning) = known.and_then(|text| text.parse().ok()) {
            return tuning;
        }
        self.measure(program).unwrap_or_else(|error| {
            tracing::warn!("{} keeps its default kernels, since they cannot be tuned: {error}", self.info().id);
            self.device.tuning()
        })
    }

    fn measure(&self, program: &Program) -> Result<Tuning> {
        let DeviceInfo { id, hardware, .. } = self.info();
        let settings = self.device.settings(false);
        let bytes: usize = program.multiplied().map(|weight| weight.bytes()).sum();
        if settings.is_empty() || !hardware || bytes < TUNED_BYTES {
            return Ok(self.device.tuning());
        }
        let mut tuner = Tuner::new(&*self.device, &settings, program, SAMPLE_LAYERS);
        if tuner.is_slow()? {
            tracing::info!("{id} is too slow to be tuned at a start: segno bench tuning does it");
            self.memo.remember(&tuning_key(program), &self.device.tuning().to_string());
            return Ok(self.device.tuning());
        }
        let (winners, outcomes) = tuner.run()?;
        for Outcome { setting, candidate, result } in outcomes {
            match result {
                Ok(measurement) => tracing::debug!("tuning {id}: {setting}={candidate} takes {measurement}"),
                Err(error) => tracing::warn!("tuning {id}: {setting}={candidate} is dropped: {error}"),
            }
        }
        tracing::info!("tuning {id}: chose {winners}");
        self.memo.remember(&tuning_key(program), &winners.to_string());
        Ok(winners)
    }

    /// `tuning` if it passes the self-test, or else the plain one if that does.
    fn passing(&self, tuning: Tuning, program: &Program, cache_type: CacheType) -> Result<Tuning> {
        let Err(failure) = self.test(&tuning, program, cache_type) else { return Ok(tuning) };
        let settings = self.device.settings(true);
        if settings.is_empty() {
            return Err(failure);
        }
        let plain = self.device.tuned(&Tuning::plain(&settings))?.tuning();
        if plain == tuning || self.test(&plain, program, cache_type).is_err() {
            return Err(failure);
        }
        tracing::warn!("{tuning} is dropped for {plain}: {failure}");
        self.memo.remember(&tuning_key(program), &plain.to_string());
        Ok(plain)
    }

    fn with_tuning<T>(&self, tuning: &Tuning, work: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        if *tuning == self.device.tuning() { work(&*self.device) } else { work(&*self.device.tuned(tuning)?) }
    }

    fn load_checked(
        &self,
        program: &Program,
        limits: &Limits,
        load: impl FnOnce(&dyn Device) -> Result<Box<dyn Backend>>,
    ) -> Result<Box<dyn Backend>> {
        let tuning = self.passing(self.choose_tuning(program), program, limits.cache_type)?;
        let backend = self.with_tuning(&tuning, load)?;
        *self.tuning.lock().unwrap_or_else(PoisonError::into_inner) = tuning;
        Ok(backend)
    }

    /// Runs the cases that have not passed before.
    fn test(&self, tuning: &Tuning, program: &Program, cache_type: CacheType) -> Result<()> {
        let Some(size) = self.size else { return Ok(()) };
        let id = &self.info().id;
        let start = Instant::now();
        let mut count = 0;
        for case in self_test::cases(&*self.device, program, cache_type, size) {
            let key = format!("self-test {tuning} {}", case.shape);
            if self.memo.recall(&key).is_none() {
                let outcome = self.with_tuning(tuning, |device| case.run(device));
                outcome.map_err(|error| failure(id, &case.name, &error))?;
                self.memo.remember(&key, "passed");
                count += 1;
            }
        }
        if count > 0 {
            tracing::info!("self-test: {id} passes {count} cases in {:.2} s", start.elapsed().as_secs_f64());
        }
        Ok(())
    }
}

impl Device for CheckedDevice {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn is_host(&self) -> bool {
        self.device.is_host()
    }

    fn rounds_to_bf16(&self) -> bool {
        self.device.rounds_to_bf16()
    }

    fn free_memory(&self) -> Option<u64> {
        self.device.free_memory()
    }

    fn weight_bytes(&self, program: &Program) -> u64 {
        self.device.weight_bytes(program)
    }

    fn allocation_bytes(&self, bytes: u64) -> u64 {
        self.device.allocation_bytes(bytes)
    }

    fn shares_scratch(&self) -> bool {
        self.device.shares_scratch()
    }

    fn rewind_bytes(&self, program: &Program, limits: &Limits) -> u64 {
        self.device.rewind_bytes(program, limits)
    }

    fn driver(&self) -> String {
        self.device.driver()
    }

    fn tuning(&self) -> Tuning {
        self.tuning.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        self.load_checked(program, limits, |device| device.load(program, limits))
    }

    fn link(&self) -> Link {
        self.device.link()
    }

    fn load_cached(&self, program: &Program, limits: &Limits, cache: ExpertCache) -> Result<Box<dyn Backend>> {
        self.load_checked(program, limits, |device| device.load_cached(program, limits, cache))
    }
}

#[cfg(test)]
mod tests;

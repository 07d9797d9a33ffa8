//! One binary for all the targets of src/fuzz. `SEGNO_FUZZ` names the one to run.

#![no_main]

use std::sync::LazyLock;

use segno::fuzz::{TARGETS, Target, mutate_json};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("SEGNO_FUZZ").unwrap_or_default();
    let target = TARGETS.iter().find(|target| target.name == name);
    target.unwrap_or_else(|| panic!("set SEGNO_FUZZ to one of {:?}", TARGETS.map(|target| target.name)))
});

/// Puts the target's seeds in the corpus, which is the first folder on the command line.
fn sow() {
    let corpus = std::env::args().skip(1).find(|word| std::path::Path::new(word).is_dir());
    for (folder, (index, seed)) in corpus.iter().cycle().zip((TARGET.seeds)().into_iter().enumerate()) {
        std::fs::write(format!("{folder}/seed-{index}"), seed).expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |data: &[u8]| (TARGET.run)(data));

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    match mutate_json(&data[..size], seed.into()).filter(|new| !seed.is_multiple_of(4) && new.len() <= most) {
        Some(new) => {
            data[..new.len()].copy_from_slice(&new);
            new.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, most),
    }
});

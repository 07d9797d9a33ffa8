//! The launches of a layer with experts or a recurrence.

use super::counts::{calls, count_step};
use super::simulated;
use crate::Token;
use crate::backend::Device;
use crate::backend::sequences::Sequences;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::{CacheType, Program, Step};
use crate::synth::Preset;
use crate::testing::test_program;

/// The first layer takes these launches, for one row and for several.
fn assert_launches(name: &str, mut program: Program, expected: &[&str]) {
    program.stores_end = program.ops.iter().position(|op| op.layer == 1);
    let mut sequences = Sequences::new(&program.cache, 1, 64, 0);
    let mut backend = simulated().load(&program, &sequences.limits(8, 1, CacheType::F16)).unwrap();
    for rows in [1, 3, 8] {
        let mut step = Step::default();
        sequences.extend(&mut step, 0, &vec![Token(1); rows], 0);
        let lines = count_step(&mut *backend, &step);
        let launched: Vec<&str> =
            calls(&lines, "kernel").map(|line| &*line.name).filter(|&name| name != "embed").collect();
        assert_eq!(launched, expected, "{name}, {rows} rows");
    }
    println!("{name}: {} launches a layer", expected.len());
}

/// Two layers in Q4_K_M, with the real heads and number of experts but narrow matrices.
fn narrowed(preset: Preset) -> Program {
    let mut shape = preset.shape();
    shape.layers = 2;
    shape.vocabulary = 512;
    shape.width = 256;
    shape.hidden = 256;
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write("q4_k_m".parse().unwrap(), file.path()).unwrap();
    Model::new(&Gguf::open(file.path()).unwrap()).unwrap().program
}

#[test]
fn a_layer_with_experts_takes_six_launches() {
    let expected = ["matvec", "attend_decode", "matvec", "project_and_route", "matvec", "matvec"];
    assert_launches("Qwen3-30B-A3B", narrowed(Preset::Qwen3_30bA3b), &expected);
    assert_launches("gpt-oss", test_program("gpt-oss"), &expected);
}

#[test]
fn a_delta_net_layer_takes_five_launches() {
    assert_launches("Qwen3.5-9B", narrowed(Preset::Qwen35_9b), &["matvec", "conv_scan", "matvec", "matvec", "matvec"]);
}

#[test]
fn a_delta_net_layer_with_experts_and_a_gated_shared_one_takes_seven_launches() {
    let expected = ["matvec", "conv_scan", "matvec", "matvec_route", "matvec", "matvec", "matvec"];
    assert_launches("Qwen3-Next", test_program("qwen3next"), &expected);
}

use std::fs;

use crate::support::{fixture, refusal, segno};

#[test]
fn perplexity_is_llama_perplexitys_and_a_short_text_is_refused() {
    let model = fixture("qwen35.gguf");
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = |i: u32| format!("Line {i} has the square {}, and <|im_end|> is plain text.\n", i * i);
    fs::write(&file, (1..=60).map(line).collect::<String>()).unwrap();
    let command = ["perplexity", "--device", "cpu", "-m", &model, "-f", file.path().to_str().unwrap()];

    let output = String::from_utf8(segno(&command).args(["-c", "128", "-ub", "50"]).output().unwrap().stdout).unwrap();
    let figures: Vec<f64> = output.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert_eq!(figures.len(), 2, "{output}");
    // The estimate and its error from llama.cpp f5e6915c2.
    for (found, expected) in figures.iter().zip([26213.2345, 2217.62384]) {
        assert!((found / expected - 1.0).abs() < 1e-3, "{output}");
    }
    assert!(refusal(segno(&command).args(["-c", "4096"])).contains("lower -c"));
}

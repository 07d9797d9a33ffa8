//! Pairs the rows of two benchmark runs, and says which differ by more than their noise.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::statistics::{margin, mean};
use crate::error::{Context, Result, bail, ensure};

/// What a row measures.
const TEST: &[&str] = &["name", "n_prompt", "n_gen", "n_depth", "sequences"];
/// What it was measured with. One of these also tells rows apart, if it varies within a file.
const CONDITIONS: &[&str] = &[
    "model_filename",
    "version",
    "build",
    "device",
    "devices",
    "description",
    "driver",
    "n_threads",
    "n_batch",
    "n_ubatch",
    "type_k",
    "type_v",
    "n_gpu_layers",
    "n_cpu_moe",
    "tensor_split",
    "top_k",
    "kernels",
];
/// These follow from the others, and may come out otherwise in the next run.
const CONSEQUENCES: &[&str] = &["kernels", "description", "driver"];
/// Runs in one process share their memory's layout and the clock's mood, so they agree better than two processes do.
const LEAST_NOISE: f64 = 0.02;

struct Row {
    fields: Map<String, Value>,
    /// Tokens or runs a second.
    rates: Vec<f64>,
}

impl Row {
    fn text(&self, field: &str) -> Option<String> {
        match self.fields.get(field)? {
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        }
    }

    fn label(&self, varied: &[&str]) -> String {
        let number = |field: &str| self.fields.get(field).and_then(Value::as_u64).unwrap_or(0) as usize;
        let [prompt, generated, depth, sequences] = [1, 2, 3, 4].map(|at| number(TEST[at]));
        let mut label =
            self.text(TEST[0]).unwrap_or_else(|| super::rates::test_name(prompt, generated, depth, sequences));
        for field in varied {
            label += &format!(", {field} {}", self.text(field).unwrap_or_default());
        }
        label
    }
}

pub struct Results {
    rows: Vec<Row>,
    pub of_kernels: bool,
}

impl Results {
    /// From the JSON of `segno bench`, of `segno bench kernels` or of llama-bench.
    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text).context(|| "it is not JSON: write it with -o json")?;
        let of_kernels = json.is_object();
        let rows = json.get("kernels").unwrap_or(&json).as_array().filter(|rows| !rows.is_empty());
        let rows = rows.context(|| "it has no rows of a benchmark")?;
        let read = |(index, row): (usize, &Value)| {
            let [all, one] = if of_kernels { ["samples", "seconds"] } else { ["samples_ts", "avg_ts"] };
            let samples = row[all].as_array().map_or(std::slice::from_ref(&row[one]), Vec::as_slice);
            let rate =
                |sample: &Value| sample.as_f64().filter(|&x| x > 0.0).map(|x| if of_kernels { 1.0 / x } else { x });
            match (row.as_object(), samples.iter().map(rate).collect::<Option<Vec<_>>>()) {
                (Some(fields), Some(rates)) if !rates.is_empty() => Ok(Row { fields: fields.clone(), rates }),
                _ => bail!("row {index} has no positive {all} or {one}"),
            }
        };
        Ok(Self { rows: rows.iter().enumerate().map(read).collect::<Result<_>>()?, of_kernels })
    }

    fn values(&self, field: &str) -> BTreeSet<String> {
        self.rows.iter().filter_map(|row| row.text(field)).collect()
    }

    /// Rows that measure the same thing again are pooled.
    fn by_label(&self, varied: &[&str]) -> Vec<(String, Vec<f64>)> {
        let mut pooled: Vec<(String, Vec<f64>)> = Vec::new();
        for row in &self.rows {
            let label = row.label(varied);
            match pooled.iter_mut().find(|known| known.0 == label) {
                Some(known) => known.1.extend(&row.rates),
                None => pooled.push((label, row.rates.clone())),
            }
        }
        pooled
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Faster,
    Slower,
    WithinNoise,
    /// One side has a single run.
    Unknown,
}

pub struct Change {
    pub label: String,
    /// The mean rates.
    pub before: f64,
    pub after: f64,
    /// The change in the rate that chance explains, as a share of `before`.
    pub noise: Option<f64>,
}

impl Change {
    pub fn gain(&self) -> f64 {
        self.after / self.before - 1.0
    }

    pub fn verdict(&self) -> Verdict {
        match self.noise {
            None => Verdict::Unknown,
            Some(noise) if self.gain().abs() <= noise => Verdict::WithinNoise,
            Some(_) if self.gain() > 0.0 => Verdict::Faster,
            Some(_) => Verdict::Slower,
        }
    }
}

pub struct Comparison {
    /// Each condition that the two runs do not share, with its values in both.
    pub conditions: Vec<(&'static str, [String; 2])>,
    pub changes: Vec<Change>,
    /// The labels that only the first has, and only the second.
    pub unpaired: [Vec<String>; 2],
}

pub fn compare(a: &Results, b: &Results) -> Result<Comparison> {
    ensure!(a.of_kernels == b.of_kernels, "one file has times of kernels and the other rates of a model");
    // A kernel's name has its batch and its cache's type.
    let fields = || CONDITIONS.iter().copied();
    let varies = |field: &&str| a.values(field).len() > 1 || b.values(field).len() > 1;
    let varied: Vec<&str> =
        fields().filter(|field| !a.of_kernels && !CONSEQUENCES.contains(field)).filter(varies).collect();
    let mut conditions = Vec::new();
    for field in fields().filter(|field| !varied.contains(field)) {
        let values = [a, b].map(|results| Vec::from_iter(results.values(field)).join(" and "));
        if values[0] != values[1] && !values.contains(&String::new()) {
            conditions.push((field, values));
        }
    }
    let mut second = b.by_label(&varied);
    let mut changes = Vec::new();
    let mut only_first = Vec::new();
    for (label, before) in a.by_label(&varied) {
        let Some(at) = second.iter().position(|other| other.0 == label) else {
            only_first.push(label);
            continue;
        };
        let (_, after) = second.remove(at);
        let noise = margin(&before, &after).map(|margin| (margin / mean(&before)).max(LEAST_NOISE));
        changes.push(Change { label, before: mean(&before), after: mean(&after), noise });
    }
    ensure!(!changes.is_empty(), "the two files have no test in common");
    let only_second = second.into_iter().map(|(label, _)| label).collect();
    Ok(Comparison { conditions, changes, unpaired: [only_first, only_second] })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn results(json: Value) -> Results {
        Results::parse(&json.to_string()).unwrap()
    }

    fn row(n_gen: u32, n_threads: u32, version: &str, samples: &[f64]) -> Value {
        json!({"n_prompt": 0, "n_gen": n_gen, "n_threads": n_threads, "version": version, "samples_ts": samples})
    }

    #[test]
    fn rows_pair_by_what_was_swept_and_only_a_change_beyond_the_noise_counts() {
        let a = results(json!([
            row(8, 1, "1", &[100.0, 101.0, 99.0]),
            row(8, 2, "1", &[200.0, 201.0, 199.0]),
            row(9, 1, "1", &[100.0, 150.0, 50.0]),
            row(9, 2, "1", &[100.0, 100.0]),
            row(10, 1, "1", &[100.0]),
            row(11, 1, "1", &[100.0]),
        ]));
        let b = results(json!([
            row(8, 2, "2", &[180.0, 181.0, 179.0]),
            row(8, 1, "2", &[110.0, 111.0, 109.0]),
            row(9, 1, "2", &[130.0, 180.0, 80.0]),
            row(9, 2, "2", &[101.0, 101.0]),
            row(10, 1, "2", &[300.0]),
        ]));
        let Comparison { conditions, changes, unpaired } = compare(&a, &b).unwrap();
        assert_eq!(conditions, [("version", ["1".to_owned(), "2".to_owned()])]);
        use Verdict::*;
        assert_eq!(
            changes.iter().map(Change::verdict).collect::<Vec<_>>(),
            [Faster, Slower, WithinNoise, WithinNoise, Unknown]
        );
        assert_eq!(changes[1].label, "tg8, n_threads 2");
        assert_eq!(unpaired, [vec!["tg11, n_threads 1".to_owned()], vec![]]);
    }

    #[test]
    fn a_kernel_that_takes_less_time_is_faster() {
        let kernels = |seconds: f64| results(json!({"kernels": [{"name": "norm", "samples": [seconds, seconds]}]}));
        let change = compare(&kernels(2.0), &kernels(1.0)).unwrap().changes.remove(0);
        assert_eq!((change.gain(), change.verdict()), (1.0, Verdict::Faster));
        assert!(compare(&kernels(1.0), &results(json!([row(1, 1, "1", &[1.0])]))).is_err());
    }

    #[test]
    fn other_files_are_refused() {
        for text in ["", "| a | b |", "[]", "{}", "[1]", r#"[{"samples_ts": [0]}]"#, r#"[{"samples_ts": []}]"#] {
            assert!(Results::parse(text).is_err(), "{text}");
        }
    }
}

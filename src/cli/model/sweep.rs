//! The model's flags as `segno bench` takes them: some may have several values, and every combination is run.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::rc::Rc;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command, FromArgMatches};

use super::{ModelArgs, Shares};
use crate::placement::DeviceChoice;
use crate::quant::DType;

/// These take a list, or are repeated.
const LISTS: [&str; 7] =
    ["threads", "batch_size", "ubatch_size", "cache_type_k", "cache_type_v", "n_gpu_layers", "n_cpu_moe"];
/// These can only be repeated, since a comma may be part of one value.
const REPEATED: [&str; 4] = ["model", "hf_repo", "device", "tensor_split"];
const MOST_RUNS: usize = 4096;

#[derive(Debug)]
pub struct Sweep {
    pub runs: Vec<SweepRun>,
}

#[derive(Debug)]
pub struct SweepRun {
    pub model: ModelArgs,
    /// Each flag that has a value, but for the model's name.
    pub flags: Vec<Flag>,
}

#[derive(Debug, Clone)]
pub struct Flag {
    /// The field's name.
    pub id: &'static str,
    pub text: String,
    /// Whether other runs have other values.
    pub is_swept: bool,
}

/// One of a flag's values.
#[derive(Clone)]
struct Value {
    flag: Option<Flag>,
    set: Rc<dyn Fn(&mut ModelArgs)>,
}

fn values<T: Clone + Send + Sync + 'static>(
    matches: &ArgMatches,
    id: &'static str,
    set: fn(&mut ModelArgs, T),
) -> Vec<Value> {
    let parsed: Vec<T> = matches.get_many(id).into_iter().flatten().cloned().collect();
    let is_swept = parsed.len() > 1;
    let value = |(value, text): (T, &std::ffi::OsStr)| Value {
        flag: Some(Flag { id, text: text.to_string_lossy().into_owned(), is_swept }),
        set: Rc::new(move |model| set(model, value.clone())),
    };
    parsed.into_iter().zip(matches.get_raw(id).into_iter().flatten()).map(value).collect()
}

/// Every file and every repository. As in llama-bench a comma parts two files, unless a file has it in its name.
fn models(matches: &ArgMatches) -> Vec<Value> {
    let repositories: Vec<String> = matches.get_many("hf_repo").into_iter().flatten().cloned().collect();
    let mut files: Vec<PathBuf> = Vec::new();
    if repositories.is_empty() || matches.value_source("model") == Some(ValueSource::CommandLine) {
        for path in matches.get_many::<PathBuf>("model").into_iter().flatten() {
            match path.to_str().filter(|_| !path.exists()) {
                Some(list) => files.extend(list.split(',').map(PathBuf::from)),
                None => files.push(path.clone()),
            }
        }
    }
    let value = |file: Option<PathBuf>, repository: Option<String>| Value {
        flag: None,
        set: Rc::new(move |model| {
            model.source.model = file.clone();
            model.source.hf_repo = repository.clone();
        }),
    };
    let files = files.into_iter().map(|file| value(Some(file), None));
    files.chain(repositories.into_iter().map(|repository| value(None, Some(repository)))).collect()
}

impl FromArgMatches for Sweep {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let axes = [
            models(matches),
            values(matches, "device", |model, device: DeviceChoice| model.device = device),
            values(matches, "n_gpu_layers", |model, layers: Option<usize>| model.n_gpu_layers = layers),
            values(matches, "n_cpu_moe", |model, layers: usize| model.n_cpu_moe = Some(layers)),
            values(matches, "tensor_split", |model, shares: Shares| model.tensor_split = Some(shares)),
            values(matches, "batch_size", |model, size: NonZeroUsize| model.batch_size = size),
            values(matches, "ubatch_size", |model, size: NonZeroUsize| model.ubatch_size = Some(size)),
            values(matches, "cache_type_k", |model, dtype: DType| model.cache_type_k = dtype),
            values(matches, "cache_type_v", |model, dtype: DType| model.cache_type_v = dtype),
            values(matches, "threads", |model, threads: i32| model.threads = threads),
        ];
        let mut combinations: Vec<Vec<&Value>> = vec![Vec::new()];
        for axis in axes.iter().filter(|axis| !axis.is_empty()) {
            if combinations.len() * axis.len() > MOST_RUNS {
                let message = format!("the lists make more than {MOST_RUNS} combinations\n");
                return Err(clap::Error::raw(ErrorKind::TooManyValues, message));
            }
            let extend = |known: &Vec<_>| axis.iter().map(|value| [&known[..], &[value]].concat()).collect::<Vec<_>>();
            combinations = combinations.iter().flat_map(extend).collect();
        }
        let mut runs = Vec::new();
        for combination in combinations {
            let mut model = ModelArgs::from_arg_matches(matches)?;
            for value in &combination {
                (value.set)(&mut model);
            }
            runs.push(SweepRun { model, flags: combination.iter().filter_map(|value| value.flag.clone()).collect() });
        }
        Ok(Self { runs })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl clap::Args for Sweep {
    fn augment_args(command: Command) -> Command {
        ModelArgs::augment_args(command).mut_args(|arg| match arg.get_id().as_str() {
            id if LISTS.contains(&id) => arg.action(ArgAction::Append).value_delimiter(','),
            id if REPEATED.contains(&id) => arg.action(ArgAction::Append),
            _ => arg,
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

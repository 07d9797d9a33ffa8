//! From flags to a loaded model with its template and defaults, for `serve` and `run` alike.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::{Map, Value};

use super::engine::EngineArgs;
use super::read_text;
use crate::error::Result;
use crate::fleet::{LoadedModel, Neighbours, Policy, Summary};
use crate::gguf::Gguf;
use crate::hub::stores::LocalModel;
use crate::placement::Options;
use crate::server::{Engines, Features, ModelCard, Service, Settings, modelfile};
use crate::text::chat::ChatFormat;
use crate::text::{ChatTemplate, PairFormat};

#[derive(Debug, clap::Args)]
pub struct TemplateArgs {
    /// A Jinja template, or the name of a format such as chatml
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE", value_name = "JINJA")]
    chat_template: Option<String>,
    /// A file with a Jinja template
    #[arg(long, env = "LLAMA_ARG_CHAT_TEMPLATE_FILE", value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
}

impl TemplateArgs {
    pub fn source(&self) -> Result<Option<String>> {
        Ok(self.chat_template_file.as_deref().map(read_text).transpose()?.or(self.chat_template.clone()))
    }
}

/// What has been read from the flags, and checked, before the model loads.
pub struct ServicePlan {
    pub template: Option<String>,
    /// The fields that a request has unless it says otherwise.
    pub defaults: Value,
    pub features: Features,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    pub route: Policy,
}

impl ServicePlan {
    pub fn start(self, engine: &EngineArgs, options: Options) -> Result<Service> {
        self.start_among(engine, &engine.model.source.files()?, options, None)
    }

    /// Flags come before what a Modelfile of Ollama's says, and that before the model's own file.
    pub fn start_among(
        self,
        engine: &EngineArgs,
        files: &LocalModel,
        mut options: Options,
        others: Option<&dyn Neighbours>,
    ) -> Result<Service> {
        let stored_defaults = modelfile::defaults(&files.modelfile)?;
        let shares = if options.unified { 1 } else { options.slots };
        let stored_context = stored_defaults["num_ctx"].as_u64().filter(|&context| context > 0);
        options.context = options.context.or(stored_context.map(|context| shares.saturating_mul(context as usize)));
        let loaded = engine.start_among(files, options, others)?;
        let card = self.card(engine, files.path.clone(), &loaded)?;
        let LoadedModel { gguf, tokenizer, engines, .. } = loaded;
        let lacks_template = gguf.opt::<String>("tokenizer.chat_template")?.is_none() && !engines[0].is_encoder();
        let source =
            if self.template.is_none() && lacks_template { files.modelfile.template()? } else { self.template };
        let template = match &source {
            Some(source) => ChatTemplate::new(source, &tokenizer)?,
            None => ChatTemplate::from_gguf(&gguf, &tokenizer)?,
        };
        let advised = Settings::default().overridden(&advised_sampling(&gguf)).unwrap_or_default();
        let defaults = advised.overridden(&stored_defaults)?.overridden(&self.defaults)?;
        defaults.check(&tokenizer)?;
        Ok(Service {
            pairs: PairFormat::from_gguf(&gguf)?,
            engines: Engines::new(engines, self.route),
            tokenizer,
            chat: ChatFormat::new(template),
            card,
            defaults,
            features: self.features,
            preamble: modelfile::preamble(&files.modelfile)?,
            responses: Default::default(),
            last_scrape: Default::default(),
        })
    }

    fn card(&self, engine: &EngineArgs, path: PathBuf, loaded: &LoadedModel) -> Result<ModelCard> {
        let LoadedModel { gguf, model, .. } = loaded;
        let Summary { parameters, weight_type, .. } = Summary::new(gguf, None);
        let mut aliases = self.aliases.clone();
        if aliases.is_empty() {
            aliases.push(engine.model.repository().map_or_else(|| path.to_string_lossy().into_owned(), String::from));
        }
        Ok(ModelCard {
            name: aliases[0].clone(),
            aliases,
            tags: self.tags.clone(),
            path,
            parameters,
            weight_type,
            is_byte_level: gguf.req::<String>("tokenizer.ggml.model")? != "llama",
            trained_context: model.trained_context,
            width: gguf.opt::<u32>(&format!("{}.embedding_length", model.architecture))?.unwrap_or(0) as usize,
            bytes: gguf.tensors().iter().map(|tensor| tensor.data.len() as u64).sum(),
            loaded: SystemTime::now(),
        })
    }
}

/// The sampling that the model's makers advise, as a request's fields.
fn advised_sampling(gguf: &Gguf) -> Value {
    let renamed = [("temp", "temperature"), ("penalty_last_n", "repeat_last_n"), ("penalty_repeat", "repeat_penalty")];
    let same =
        ["top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"];
    let read = |(key, field): (&str, &str)| {
        let key = format!("general.sampling.{key}");
        let number = gguf.opt::<f32>(&key).ok().flatten().or(gguf.opt::<i32>(&key).ok().flatten().map(|n| n as f32))?;
        Some((field.to_owned(), number.into()))
    };
    renamed.into_iter().chain(same.map(|key| (key, key))).filter_map(read).collect::<Map<_, _>>().into()
}

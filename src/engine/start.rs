//! Loads an engine's models and starts its thread.

use std::sync::{Arc, Mutex, mpsc};

use super::Engine;
use super::adapters::AdapterSet;
use super::command::{Command, Submitter};
use super::draft::{DraftOptions, Drafter, MAX_DRAFT, check_vocabularies};
use super::embedder::{Embedder, StepSize};
use super::images::ImageQueue;
use super::park::Footprint;
use super::runner::{ModelRole, ModelRunner};
use super::worker::{Worker, check_files};
use crate::backend::Device;
use crate::error::{Error, Result, ensure};
use crate::gguf::Gguf;
use crate::media::Encoder;
use crate::models::{Embedding, Model, TokenLimits};
use crate::placement::budget::Budget;
use crate::placement::{Devices, Options, budget};
use crate::storage::identity::Identity;
use crate::text::Tokenizer;

/// A model with the file that it came from.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub gguf: &'a Gguf,
    pub model: &'a Model,
}

/// What may run beside the main model.
#[derive(Default)]
pub struct Companions<'a> {
    pub draft: Option<Source<'a>>,
    pub drafts: DraftOptions,
    /// An image projector. The main model is then one that takes images.
    pub projector: Option<&'a Gguf>,
    pub image_tokens: TokenLimits,
    /// Those that the main model was built with.
    pub adapters: Arc<AdapterSet>,
}

impl Engine {
    pub fn start(
        target: Source,
        &Companions { draft, ref drafts, projector, image_tokens, ref adapters }: &Companions,
        tokenizer: Arc<Tokenizer>,
        devices: &Devices,
        options: &Options,
    ) -> Result<Self> {
        let sources = [Some(target.gguf), draft.map(|draft| draft.gguf), projector];
        let files: Vec<_> = sources.into_iter().flatten().flat_map(Gguf::files).cloned().collect();
        let about_draft = |error: Error| error.during("cannot use the draft model");
        let is_encoder = target.model.is_encoder;
        if let Some(draft) = draft {
            ensure!(!is_encoder && !draft.model.is_encoder, "an encoder neither drafts nor takes drafts");
            Tokenizer::from_gguf(draft.gguf)
                .and_then(|own| check_vocabularies(&tokenizer, &own))
                .map_err(about_draft)?;
        }
        let encoder = projector.map(|file| Encoder::load(file, image_tokens, target.model, &tokenizer, devices.main()));
        let (encoder, images) = encoder.transpose().map_err(|error| error.during("cannot use the projector"))?.unzip();
        let images_see_ahead = target.model.images_see_ahead;
        let image_rows = images.as_ref().filter(|_| images_see_ahead).map_or(0, |reader| reader.most_tokens());
        let longest = drafts.longest(draft.is_some());
        ensure!(longest <= MAX_DRAFT, "--spec-draft-n-max is {longest}: the limit is {MAX_DRAFT}");
        let work = budget::Workload {
            target: target.model,
            draft: draft.map(|draft| draft.model),
            image_rows,
            longest_draft: longest,
        };
        let (budget, draft_budget) = budget::plan(&work, devices, options)?;
        let chances = drafts.synthetic.as_ref().map_or(Ok(Vec::new()), |synthetic| synthetic.chances(longest))?;
        if !chances.is_empty() {
            tracing::warn!(
                "drafts are accepted by chance, so replies are not the model's: use this only for benchmarks"
            );
        }
        let slots = options.slots;
        let context = budget.limits.max_cells;
        let boundary_spacing = budget.boundary_spacing().max(draft_budget.as_ref().map_or(0, Budget::boundary_spacing));

        let steps = is_encoder.then(|| StepSize::new(options.step_rows, &budget.limits));
        let embedding = target.model.embedding.clone();
        let embedder =
            embedding.as_ref().map(|embedding| Embedder::load(embedding, devices.main(), steps)).transpose()?;

        let (commands, inbox) = mpsc::channel();
        let load = |role: ModelRole, Source { gguf, model }: Source, device: &dyn Device, budget: Budget| {
            let stores = !is_encoder && (options.slot_files || options.disk.is_some());
            let identity = stores.then(|| Identity::new(gguf, model, budget.limits.cache_type));
            let disk = options.disk.as_deref().zip(identity.as_ref());
            let commands = commands.clone();
            let on_fetched = Arc::new(move |blob, page| drop(commands.send(Command::Fetched(role, blob, page))));
            ModelRunner::load(role, &model.program, device, budget, disk, on_fetched).map(|runner| (runner, identity))
        };
        let draft =
            draft.zip(draft_budget).map(|(draft, budget)| load(ModelRole::Draft, draft, devices.main(), budget));
        let (draft, draft_identity) = draft.transpose().map_err(about_draft)?.unzip();
        // Last, since it is placed by what memory is left.
        let (mut runner, identity) = load(ModelRole::Target, target, devices, budget)?;
        runner.sched.awaits_images = true;

        check_files(&files)?;
        let versions = files.iter().map(|file| file.version()).collect();

        let vocabulary = target.model.vocabulary;
        let shared = draft.as_ref().map_or(vocabulary, |draft| draft.vocabulary.min(vocabulary));
        let drafter =
            Drafter { options: drafts.clone(), model: draft, vocabulary: shared, context, chances, is_resting: false };
        let draft_kinds = drafter.kinds();
        let status = Arc::<Mutex<_>>::default();
        let submitter = Submitter {
            commands: commands.clone(),
            status: status.clone(),
            tokenizer: tokenizer.clone(),
            boundary_spacing,
            next_request: Arc::default(),
        };
        let queue = encoder.map(|encoder| ImageQueue::start(encoder, commands.clone())).transpose()?;
        let mut worker = Worker::new(runner, drafter, queue, embedder, files, submitter.clone(), context);
        for runner in worker.runners() {
            runner.sched.images_see_ahead = images_see_ahead;
        }
        let footprint = Footprint::new(worker.runners(), devices.main().is_host(), options);
        let shared_cache = worker.shared_cache.clone();
        let log = tracing::Span::current();
        let run = move || log.in_scope(|| worker.run(&inbox));
        let thread = std::thread::Builder::new().name("engine".into()).spawn(run);
        let thread = thread.map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))?;
        Ok(Self {
            commands,
            thread: Mutex::new(Some(thread)),
            status,
            shared_cache,
            open: Arc::new(()),
            submitter,
            tokenizer,
            identities: identity.into_iter().chain(draft_identity.flatten()).collect(),
            images,
            // The head's weights would keep the file mapped while the engine sleeps.
            embedding: embedding.map(|embedding| Embedding { head: None, ..embedding }),
            versions,
            footprint,
            is_encoder,
            adapters: adapters.clone(),
            draft_kinds,
            vocabulary,
            context,
            slots,
        })
    }
}

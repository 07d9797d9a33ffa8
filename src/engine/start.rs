//! Loads an engine's models and starts its thread.

use std::sync::{Arc, Mutex, mpsc};

use super::Engine;
use super::adapters::AdapterSet;
use super::command::{Command, Submitter};
use super::draft::{DraftOptions, Drafter, Follower, HeadFollower, MAX_DRAFT, SmallModel};
use super::embedder::{Embedder, StepSize};
use super::images::ImageQueue;
use super::park::Footprint;
use super::runner::{ModelRole, ModelRunner};
use super::worker::{Worker, check_files};
use crate::backend::Device;
use crate::error::{Error, Result, ensure};
use crate::gguf::Gguf;
use crate::media::Encoder;
use crate::models::heads::{Drafting, Head};
use crate::models::{Embedding, Model, TokenLimits};
use crate::placement::budget::Budget;
use crate::placement::{Devices, Options, budget, footprint_beside};
use crate::program::Program;
use crate::storage::identity::Identity;
use crate::text::Tokenizer;

/// A model with the file that it came from.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub gguf: &'a Gguf,
    pub model: &'a Model,
}

/// What drafts for the main model.
#[derive(Clone, Copy)]
pub enum DraftSource<'a> {
    Model(Source<'a>),
    /// The main model then has the outputs that it needs.
    Head(&'a Gguf, &'a Head),
}

impl<'a> DraftSource<'a> {
    fn source(self) -> Source<'a> {
        match self {
            Self::Model(source) => source,
            Self::Head(gguf, head) => Source { gguf, model: &head.model },
        }
    }
}

impl Companions<'_> {
    /// What has to find room in memory.
    pub fn workload<'a>(&'a self, target: &'a Model, devices: &Devices, image_rows: usize) -> budget::Workload<'a> {
        let is_on_host = devices.main().is_host();
        let is_block = |head: &Head| matches!(head.traits.drafting, Drafting::Block { .. });
        let block_rows = match self.draft {
            Some(DraftSource::Head(_, head)) if is_block(head) => {
                1 + head.traits.longest.min(self.drafts.longest_from_model(is_on_host))
            }
            _ => 0,
        };
        budget::Workload {
            target,
            draft: self.draft.map(|draft| draft.source().model),
            image_rows,
            longest_draft: if target.is_encoder { 0 } else { self.drafts.longest(self.draft.is_some(), is_on_host) },
            block_rows,
            other_bytes: 0,
        }
    }
}

/// What may run beside the main model.
#[derive(Default)]
pub struct Companions<'a> {
    pub draft: Option<DraftSource<'a>>,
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
        companions: &Companions,
        tokenizer: Arc<Tokenizer>,
        devices: &Devices,
        options: &Options,
    ) -> Result<Self> {
        let Companions { draft: drafting, ref drafts, projector, image_tokens, ref adapters } = *companions;
        let draft = drafting.map(DraftSource::source);
        let sources = [Some(target.gguf), draft.map(|draft| draft.gguf), projector];
        let files: Vec<_> = sources.into_iter().flatten().flat_map(Gguf::files).cloned().collect();
        let about_draft = |error: Error| error.during("cannot use the draft model");
        let is_encoder = target.model.is_encoder;
        let is_of_decoders = draft.is_none_or(|draft| !is_encoder && !draft.model.is_encoder);
        ensure!(is_of_decoders, "an encoder neither drafts nor takes drafts");
        let encoder = projector.map(|file| Encoder::load(file, image_tokens, target.model, &tokenizer, devices.main()));
        let (encoder, images) = encoder.transpose().map_err(|error| error.during("cannot use the projector"))?.unzip();
        let images_see_ahead = target.model.images_see_ahead;
        let image_rows = images.as_ref().filter(|_| images_see_ahead).map_or(0, |reader| reader.most_tokens());
        let work = companions.workload(target.model, devices, image_rows);
        let longest = work.longest_draft;
        ensure!(longest <= MAX_DRAFT, "--spec-draft-n-max is {longest}: the limit is {MAX_DRAFT}");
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
        let stores = !is_encoder && (options.slot_files || options.disk.is_some());
        let identify =
            |source: Source, budget: &Budget| Identity::new(source.gguf, source.model, budget.limits.cache_type);
        let identity = stores.then(|| identify(target, &budget));
        let load =
            |role: ModelRole, program: &Program, identity: &Option<Identity>, device: &dyn Device, budget: Budget| {
                let disk = options.disk.as_deref().zip(identity.as_ref());
                let commands = commands.clone();
                let on_fetched = Arc::new(move |blob, page| drop(commands.send(Command::Fetched(role, blob, page))));
                ModelRunner::load(role, program, device, budget, disk, on_fetched)
            };
        let vocabulary = target.model.vocabulary;
        let mut draft_identity = None;
        let mut draft_bytes = 0;
        let mut draft = None;
        if let Some((source, budget)) = drafting.zip(draft_budget) {
            draft_identity = stores.then(|| identify(source.source(), &budget));
            draft_bytes = footprint_beside(&source.source().model.program, &budget.limits, &target.model.program);
            let (program, follower): (_, Box<dyn Follower>) = match source {
                DraftSource::Model(Source { model, .. }) => {
                    (&model.program, Box::new(SmallModel { vocabulary: model.vocabulary.min(vocabulary) }))
                }
                DraftSource::Head(_, head) => {
                    // Its cells follow from the target's weights too.
                    for (own, target) in draft_identity.iter_mut().zip(&identity) {
                        own.fingerprint = own.fingerprint.rotate_left(1) ^ target.fingerprint;
                    }
                    (&head.program, Box::new(HeadFollower::new(head)))
                }
            };
            let runner =
                load(ModelRole::Draft, program, &draft_identity, devices.main(), budget).map_err(about_draft)?;
            devices.note_loaded(program);
            draft = Some((runner, follower));
        }
        // Last, since it is placed by what memory is left.
        let mut runner = load(ModelRole::Target, &target.model.program, &identity, devices, budget)?;
        runner.sched.awaits_images = true;

        check_files(&files)?;
        let versions = files.iter().map(|file| file.version()).collect();

        let off = DraftOptions::off();
        let drafts = if is_encoder { &off } else { drafts };
        let drafter = Drafter::new(drafts, draft, chances, context, devices.main().is_host());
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
        if let Some(target) = worker.runners().next() {
            target.sched.stops_where_resent = !devices.main().is_host();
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
            identities: identity.into_iter().chain(draft_identity).collect(),
            images,
            // The head's weights would keep the file mapped while the engine sleeps.
            embedding: embedding.map(|embedding| Embedding { head: None, ..embedding }),
            versions,
            footprint,
            is_encoder,
            adapters: adapters.clone(),
            draft_kinds,
            draft_bytes,
            vocabulary,
            context,
            slots,
        })
    }
}

//! The models that a server offers: the one that its flags name, or as a router all that its user has.

use std::path::PathBuf;
use std::sync::Arc;

use super::loader::Loader;
use super::presets::{Author, FlagList, OWN_FLAGS, Preset, Presets, is_server_flag};
use super::{Args, command, names, parse};
use crate::error::Result;
use crate::fleet::{Definition, Listing, registry};
use crate::hub::stores::{self, LocalModel, Store};
use crate::hub::{Companion, Hub};
use crate::placement::budget::shared_ram_bytes;
use crate::server::{Offer, ResponseStore, Service};
use crate::storage::tiers::PerTier;

pub fn offer(args: Args) -> Result<Offer> {
    let source = &args.engine.model.source;
    let from_repository = source.spec().map(|spec| source.hub()?.preset(&spec)).transpose()?.flatten();
    if from_repository.is_none() && (source.file().is_some() || source.spec().is_some()) {
        return one_model(args);
    }
    let options = args.engine.options();
    let hub = source.hub()?;
    let sources = Sources {
        hub: hub.clone(),
        folder: args.models_dir.clone(),
        presets: from_repository
            .map(|path| (path, Author::Repository))
            .into_iter()
            .chain(args.models_preset.clone().map(|path| (path, Author::User)))
            .collect(),
        command_line: args.command_line.clone(),
        idle_limit: args.idle_limit(),
        responses: Arc::default(),
    };
    sources.warn_of_idle_keys()?;
    Ok(Offer {
        registry: registry::Config {
            is_router: true,
            most_loaded: Some(args.models_max).filter(|&most| most > 0),
            margin_bytes: args.models_memory_margin.saturating_mul(1 << 20),
            tiers: PerTier { ram: options.ram_bytes.unwrap_or_else(shared_ram_bytes), disk: options.disk_bytes },
            disk: options.disk,
        },
        autoloads: args.flags.is_on("models-autoload"),
        hub: Some(hub),
        scan: Box::new(move || sources.scan()),
    })
}

fn one_model(args: Args) -> Result<Offer> {
    if args.models_dir.is_some() {
        tracing::warn!("--models-dir has no effect, since -m or -hf names the one model");
    }
    let source = &args.engine.model.source;
    let mut aliases = names(&args.alias);
    if aliases.is_empty() {
        aliases.extend(source.repository().map(String::from).or(source.file().map(|path| path.display().to_string())));
    }
    let definition = Definition {
        name: aliases[0].clone(),
        aliases,
        tags: names(&args.tags),
        idle_limit: args.idle_limit(),
        ..Definition::default()
    };
    let loader = Arc::new(Loader::new(Arc::default(), false));
    let args = Arc::new(args);
    let scan = move || {
        let loader = loader.clone();
        let args = args.clone();
        Ok(vec![Listing::new(
            definition.clone(),
            None,
            Box::new(move |listing, others| loader.load(&args, listing, others)),
        )])
    };
    Ok(Offer { registry: registry::Config::default(), autoloads: true, hub: None, scan: Box::new(scan) })
}

/// Where a router's models come from.
struct Sources {
    hub: Hub,
    folder: Option<PathBuf>,
    /// The weakest first.
    presets: Vec<(PathBuf, Author)>,
    command_line: FlagList,
    /// That of a model without a preset of its own.
    idle_limit: Option<std::time::Duration>,
    responses: Arc<ResponseStore>,
}

/// A model before it has a loader.
struct Found {
    definition: Definition,
    files: Option<LocalModel>,
    flags: FlagList,
}

impl Sources {
    fn read_presets(&self) -> Result<Presets> {
        let mut all = Presets::default();
        for (path, author) in &self.presets {
            let Presets { global, models } = Presets::read(path, *author, &command())?;
            all.global = Preset { flags: all.global.flags.under(&global.flags), ..global };
            all.models.retain(|earlier| models.iter().all(|preset| preset.name != earlier.name));
            all.models.extend(models);
        }
        Ok(all)
    }

    /// Only at the start, since the presets are read again and again.
    fn warn_of_idle_keys(&self) -> Result<()> {
        for Preset { name, flags, .. } in self.read_presets()?.models {
            let ignored = parse(&flags).and_then(|args| args.flags.ignored()).unwrap_or_default();
            if !ignored.is_empty() {
                tracing::warn!("these flags of [{name}] have no effect in segno: {}", ignored.join(", "));
            }
            for flag in flags.names().filter(|flag| is_server_flag(flag)) {
                tracing::warn!("{flag} has no effect in [{name}]: it is the server's, so move it to [*]");
            }
        }
        Ok(())
    }

    fn flags(&self, global: &Preset, own: &FlagList) -> FlagList {
        let shared = |flags: &FlagList| flags.filtered(|name| !OWN_FLAGS.contains(&name));
        shared(&global.flags).under(own).under(&shared(&self.command_line)).filtered(|name| !is_server_flag(name))
    }

    fn scan(&self) -> Result<Vec<Listing<Service>>> {
        let Presets { global, models: presets } = self.read_presets()?;
        let stored = |model: LocalModel| Found {
            definition: Definition {
                name: model.name.clone(),
                aliases: model.aliases.clone(),
                store: model.store,
                repository: (model.store == Store::Cache).then(|| model.name.clone()),
                loads_at_start: global.loads_at_start == Some(true),
                idle_limit: self.idle_limit,
                ..Definition::default()
            },
            files: Some(model),
            flags: self.flags(&global, &FlagList::default()),
        };
        let mut all: Vec<_> = stores::all(&self.hub, self.folder.as_deref())?.into_iter().map(stored).collect();
        for preset in &presets {
            self.apply(preset, &global, &mut all).map_err(|error| error.during(format_args!("[{}]", preset.name)))?;
        }
        Ok(all.into_iter().map(|found| self.listing(found)).collect())
    }

    /// Adds the preset's model, or gives its flags to the stored model of its name.
    fn apply(&self, preset: &Preset, global: &Preset, all: &mut Vec<Found>) -> Result<()> {
        let flags = self.flags(global, &preset.flags);
        let args = parse(&flags)?;
        args.flags.ignored()?;
        let source = &args.engine.model.source;
        let is_own = source.spec().is_some() || source.file().is_some();
        let stored = stores::by_name(all.iter(), &preset.name, |one| (&one.definition.name, &one.definition.aliases));
        let name = stored.filter(|_| !is_own).map_or(&preset.name, |one| &one.definition.name).clone();
        let earlier = all.extract_if(.., |one| one.definition.name == name).next();
        let Found { mut definition, mut files, .. } = earlier.filter(|_| !is_own).unwrap_or_else(|| Found {
            definition: Definition { name, repository: source.spec(), ..Definition::default() },
            files: match source.spec() {
                Some(spec) => self.hub.local(&spec),
                None => source.file().map(|path| LocalModel::at(path.into())),
            },
            flags: FlagList::default(),
        });
        definition.aliases.extend(names(&args.alias));
        definition.tags = names(&args.tags);
        definition.loads_at_start = preset.loads_at_start.or(global.loads_at_start) == Some(true);
        definition.idle_limit = args.idle_limit();
        if let (Some(files), Some(projector)) = (&mut files, flags.value("mmproj")) {
            files.companions.retain(|(kind, _)| *kind != Companion::Projector);
            files.companions.push((Companion::Projector, projector.into()));
        }
        if preset.hides_cached.or(global.hides_cached) == Some(true) {
            let specs = source.spec().into_iter().chain(flags.value("spec-draft-hf").map(String::from));
            let paths: Vec<_> = specs.filter_map(|spec| self.hub.cached(&spec)).collect();
            for one in all.iter_mut().filter(|one| one.definition.store == Store::Cache) {
                one.definition.is_hidden |= one.files.as_ref().is_some_and(|files| paths.contains(&files.path));
            }
        }
        all.push(Found { definition, files, flags });
        Ok(())
    }

    fn listing(&self, Found { mut definition, files, flags }: Found) -> Listing<Service> {
        definition.flags = flags.filtered(|name| name != "hf-token").words();
        let loader = Loader::new(self.responses.clone(), true);
        Listing::new(definition, files, Box::new(move |listing, others| loader.load(&parse(&flags)?, listing, others)))
    }
}

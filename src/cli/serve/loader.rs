//! Loads one of a server's models, again and again.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::Args;
use crate::error::Result;
use crate::fleet::{Listing, Neighbours};
use crate::placement::Options;
use crate::server::{LastScrape, ResponseStore, Service};

/// What lasts from one load of a model to the next.
pub struct Loader {
    responses: Arc<ResponseStore>,
    last_scrape: Arc<LastScrape>,
    is_among_others: bool,
}

impl Loader {
    pub fn new(responses: Arc<ResponseStore>, is_among_others: bool) -> Self {
        Self { responses, last_scrape: Arc::default(), is_among_others }
    }

    pub fn load(&self, args: &Args, listing: &Listing<Service>, others: &dyn Neighbours) -> Result<Service> {
        let plan = args.service_plan()?;
        // A model that wakes is not looked for again.
        let files = match listing.files.get() {
            Some(files) => files,
            None => args.engine.model.source.files().map(|files| listing.files.get_or_init(|| files))?,
        };
        let slot_files = plan.features.slot_folder.is_some();
        let mut options = Options { slot_files, replicas: args.replicas.into(), ..args.engine.options() };
        if self.is_among_others {
            // Two models may have one file.
            let folder = format!("model-{:016x}", xxh3_64(listing.name().as_bytes()));
            options.disk = options.disk.map(|root| root.join(folder));
        }
        let mut service = plan.start_among(&args.engine, files, options, Some(others))?;
        service.card.name = listing.name().into();
        service.card.aliases = listing.definition.aliases.clone();
        Ok(Service { responses: self.responses.clone(), last_scrape: self.last_scrape.clone(), ..service })
    }
}

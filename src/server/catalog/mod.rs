//! All of a server's models, and the routes that are about them and need none to be loaded.

mod events;
pub mod files;
pub mod routes;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;

use self::events::Events;
use super::Service;
use super::http::exchange::Query;
use super::http::json::Field;
use super::memory::allocator;
use crate::error::Result;
use crate::fleet::Listing;
use crate::fleet::downloads::Downloads;
use crate::fleet::registry::{self, Lease, Registry, Snapshot, Status};
use crate::hub::Hub;

/// The stores are looked through no more often than this, unless a client asks for it.
const RESCAN_PAUSE: Duration = Duration::from_secs(1);

pub type Model = Snapshot<Service>;

/// Which models a server has, and how it keeps them.
pub struct Offer {
    pub registry: registry::Config,
    /// Whether a request loads its model.
    pub autoloads: bool,
    /// Where a router downloads to.
    pub hub: Option<Hub>,
    pub scan: Box<dyn Fn() -> Result<Vec<Listing<Service>>> + Send + Sync>,
}

pub struct Catalog {
    pub registry: Registry<Service>,
    pub offer: Offer,
    events: Arc<Events>,
    downloads: Arc<Downloads>,
    /// Locked during a scan, so that an earlier one cannot undo a later one.
    last_scan: Mutex<Instant>,
}

/// A request to one of these routes.
pub struct Inquiry {
    pub catalog: Arc<Catalog>,
    pub path: String,
    pub query: Query,
    pub json: Value,
}

impl Inquiry {
    pub fn body(&self) -> Field<'_> {
        Field::root(&self.json)
    }

    /// The name that the body or else the query gives, which may be empty.
    pub fn model_name(&self) -> Result<String> {
        Ok(self.body().get("model").opt()?.or_else(|| self.query.get("model")).unwrap_or_default())
    }
}

impl Catalog {
    pub fn open(offer: Offer) -> Result<Arc<Self>> {
        let listings = (offer.scan)()?;
        let events = Arc::<Events>::default();
        let own = events.clone();
        let observe = move |name: &str, status: &Status, service: Option<&Service>| {
            if matches!(status, Status::Unloaded | Status::Sleeping | Status::Failed(_)) {
                allocator::trim();
            }
            own.publish(name, "status_change", Some(routes::status_change(status, service)));
        };
        let registry = Registry::start(offer.registry.clone(), Box::new(observe))?;
        registry.set_listings(listings, true);
        Ok(Arc::new(Self { registry, offer, events, downloads: Arc::default(), last_scan: Mutex::new(Instant::now()) }))
    }

    pub fn is_router(&self) -> bool {
        self.offer.registry.is_router
    }

    /// Reads the stores and the presets again. With `unloads`, that holds for models in use too.
    fn rescan(&self, unloads: bool) -> Result<()> {
        let mut last_scan = self.last_scan.lock().unwrap_or_else(PoisonError::into_inner);
        let listings = (self.offer.scan)();
        *last_scan = Instant::now();
        if self.registry.set_listings(listings?, unloads) {
            self.events.publish("*", "models_reload", None);
        }
        Ok(())
    }

    /// Notices what has been pulled or removed since. A preset file that is being edited changes nothing.
    fn refresh(&self) {
        if self.is_router() && self.last_scan.lock().unwrap_or_else(PoisonError::into_inner).elapsed() >= RESCAN_PAUSE {
            let _ = self.rescan(false);
        }
    }

    /// Those that are not hidden. It may read the disk, as [`Self::find`] may.
    pub fn listed(&self) -> Vec<Model> {
        self.refresh();
        self.registry.all().into_iter().filter(|model| !model.listing.definition.is_hidden).collect()
    }

    pub fn find(&self, name: &str) -> Result<Model> {
        match self.registry.find(name) {
            Ok(model) if model.is_running() => Ok(model),
            Ok(_) => {
                self.refresh();
                self.registry.find(name)
            }
            // It may have been pulled a moment ago.
            Err(_) => {
                let _ = self.rescan(false);
                self.registry.find(name)
            }
        }
    }

    /// Waits until the model is loaded. A request that is dropped meanwhile has nothing loaded for it.
    pub async fn lease(&self, model: Model, keep_alive: Option<Duration>) -> Result<Lease<Service>> {
        let (sink, lease) = tokio::sync::oneshot::channel();
        let _waiting = self.registry.lease(&model, keep_alive, move |lease| drop(sink.send(lease)))?;
        drop(model);
        lease.await.map_err(crate::Error::system)?
    }
}

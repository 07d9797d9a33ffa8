//! One packed copy of each weight, for all the programs that multiply by it. It goes with the last of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::panels::{Pack, Packed};
use super::team::Threads;
use crate::error::Result;
use crate::program::{Program, Weight};

static PACKS: Mutex<Vec<Weak<Pack>>> = Mutex::new(Vec::new());

/// A program's weights, by name.
pub struct Weights(HashMap<String, (Arc<Pack>, Packed)>);

impl Weights {
    /// Packs those that no loaded program has.
    pub fn new(program: &Program, lanes: usize, threads: &Threads) -> Result<Self> {
        let registry = || PACKS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut packs: Vec<_> =
            registry().iter().filter_map(Weak::upgrade).filter(|pack| pack.lanes == lanes).collect();
        let is_missing = |weight: &&Weight| packs.iter().all(|pack| pack.find(weight).is_none());
        let missing: Vec<_> = program.multiplied().filter(is_missing).collect();
        if !missing.is_empty() {
            let pack = Arc::new(threads.enter(|team| Pack::new(&missing, lanes, team))?);
            registry().retain(|known| known.strong_count() > 0);
            registry().push(Arc::downgrade(&pack));
            packs.push(pack);
        }
        let mut by_name = HashMap::new();
        for weight in program.weights() {
            if let Some((pack, packed)) = packs.iter().find_map(|pack| Some((pack, pack.find(weight)?))) {
                by_name.insert(weight.name.clone(), (pack.clone(), packed));
                continue;
            }
            // A table that stays in the file is read a row at a time, and a row from the disk would stall a step.
            for matrix in &weight.matrices {
                matrix.read_ahead();
            }
        }
        Ok(Self(by_name))
    }

    /// `None` for an embedding table that is only looked up, which stays in the file.
    pub fn find(&self, weight: &Weight) -> Option<(&Pack, Packed)> {
        self.0.get(&weight.name).map(|(pack, packed)| (&**pack, *packed))
    }
}

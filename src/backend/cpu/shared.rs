//! One packed copy of each weight, for all the programs that multiply by it. It goes with the last of them.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::host;
use super::in_file::ReadAhead;
use super::panels::{Pack, Packed};
use super::team::Threads;
use crate::backend::residency::{self, Residency};
use crate::error::Result;
use crate::program::{Program, Weight};

static PACKS: Mutex<Vec<Weak<Pack>>> = Mutex::new(Vec::new());

/// A program's weights, by name.
pub struct Weights {
    packed: HashMap<String, (Arc<Pack>, Packed)>,
    experts_in_file: HashMap<String, ReadAhead>,
    tables_by_row: HashSet<String>,
}

impl Weights {
    /// Packs those that `residency` wants copied and that no loaded program has.
    pub fn new(program: &Program, residency: Residency, lanes: usize, threads: &Threads) -> Result<Self> {
        let registry = || PACKS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut packs: Vec<_> =
            registry().iter().filter_map(Weak::upgrade).filter(|pack| pack.lanes == lanes).collect();
        let mut missing = residency.copied(program);
        missing.retain(|weight| packs.iter().all(|pack| pack.find(weight).is_none()));
        if !missing.is_empty() {
            let pack = Arc::new(threads.enter(|team| Pack::new(&missing, lanes, team))?);
            if residency.is_locked {
                pack.lock();
            }
            registry().retain(|known| known.strong_count() > 0);
            registry().push(Arc::downgrade(&pack));
            packs.push(pack);
        }
        let find = |weight: &Weight| {
            packs.iter().find_map(|pack| Some((weight.name.clone(), (pack.clone(), pack.find(weight)?))))
        };
        let packed: HashMap<_, _> = program.weights().into_iter().filter_map(find).collect();
        let is_in_file = |weight: &&Weight| !packed.contains_key(&weight.name);

        let mut tables_by_row = HashSet::new();
        for table in residency::tables(program).filter(is_in_file) {
            for matrix in &table.matrices {
                if residency.is_by_row(table) {
                    matrix.expect_scattered_reads();
                    tables_by_row.insert(table.name.clone());
                } else {
                    // A row from the disk would stall a step.
                    matrix.read_ahead();
                }
            }
        }

        let experts: Vec<_> = program.multiplied().filter(is_in_file).collect();
        let bytes = experts.iter().map(|weight| weight.bytes() as u64).sum();
        let spare = if experts.is_empty() { 0 } else { host::file_cache_memory().unwrap_or(0) };
        let experts_in_file =
            experts.into_iter().map(|weight| (weight.name.clone(), ReadAhead::new(weight, spare, bytes))).collect();
        Ok(Self { packed, experts_in_file, tables_by_row })
    }

    /// `None` for a weight that stays in the file.
    pub fn find(&self, weight: &Weight) -> Option<(&Pack, Packed)> {
        self.packed.get(&weight.name).map(|(pack, packed)| (&**pack, *packed))
    }

    /// Starts to read these experts' matrices, if the stack stays in the file.
    pub fn request_experts(&self, stack: &Weight, experts: impl Iterator<Item = usize>) {
        let Some(read_ahead) = self.experts_in_file.get(&stack.name) else { return };
        for expert in experts {
            read_ahead.request(stack, expert);
        }
    }

    /// Starts to read these rows, all at once, if the table is read by the row.
    pub fn request_rows(&self, table: &Weight, rows: impl Iterator<Item = usize>) {
        if !self.tables_by_row.contains(&table.name) {
            return;
        }
        let length = table.dtype.row_bytes(table.cols);
        for row in rows {
            table.matrices[0].slice(row * length..(row + 1) * length).read_ahead();
        }
    }
}

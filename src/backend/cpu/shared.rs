//! One copy of the packed weights for all the replicas of a model.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::panels::Weights;
use super::team::Threads;
use crate::error::Result;
use crate::program::{Program, Weight};

pub struct SharedWeights {
    weights: Weights,
    /// Known by their addresses, which nothing else can take while they are held here.
    sources: Vec<Weight>,
}

fn is_same((a, b): (&Weight, &Weight)) -> bool {
    (&a.name, a.dtype, a.rows, a.cols) == (&b.name, b.dtype, b.rows, b.cols)
        && a.matrices.iter().map(|bytes| bytes.as_ptr()).eq(b.matrices.iter().map(|bytes| bytes.as_ptr()))
}

impl SharedWeights {
    /// As [`Weights::pack`], unless a loaded program has done so.
    pub fn pack(program: &Program, lanes: usize, threads: &Threads) -> Result<Arc<Self>> {
        static PACKED: Mutex<Vec<Weak<SharedWeights>>> = Mutex::new(Vec::new());
        let packed = || PACKED.lock().unwrap_or_else(PoisonError::into_inner);
        let sources: Vec<_> = program.weights().into_iter().cloned().collect();
        let fits = |known: &Arc<Self>| {
            (known.lanes, known.sources.len()) == (lanes, sources.len())
                && known.sources.iter().zip(&sources).all(is_same)
        };
        if let Some(known) = packed().iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(known);
        }
        let new = Arc::new(Self { weights: threads.enter(|team| Weights::pack(program, lanes, team))?, sources });
        packed().retain(|known| known.strong_count() > 0);
        packed().push(Arc::downgrade(&new));
        Ok(new)
    }
}

impl std::ops::Deref for SharedWeights {
    type Target = Weights;

    fn deref(&self) -> &Weights {
        &self.weights
    }
}

//! The blobs that may leave a tier, in the order in which they do. No operation's cost grows with their number by more
//! than its logarithm.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::BlobId;

/// The logarithm of what a blob saves. Zero is nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worth(pub u8);

impl Worth {
    /// Of what an idle slot needs: more than any checkpoint's, at any age.
    pub const SLOT: Self = Self(200);
}

/// Of two blobs of the same worth, the one that was used earlier goes first, and then the deeper.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub worth: Worth,
    pub used: u64,
    pub end: Reverse<usize>,
}

impl Rank {
    /// Its worth divided by its age at `clock`. The least goes first. The bits of a positive float sort as it does.
    pub fn priority(self, clock: u64) -> impl Ord {
        let worth = if self.worth.0 == 0 { 0.0 } else { 2.0_f64.powi(self.worth.0.into()) };
        let age = 1.0 + clock.saturating_sub(self.used) as f64;
        ((worth / age).to_bits(), self.used, self.end)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Shelf(BTreeSet<(Rank, BlobId)>);

impl Shelf {
    /// With no rank, a blob is not on the shelf.
    pub fn update(&mut self, id: BlobId, before: Option<Rank>, after: Option<Rank>) {
        if before == after {
            return;
        }
        if let Some(rank) = before {
            self.0.remove(&(rank, id));
        }
        if let Some(rank) = after {
            self.0.insert((rank, id));
        }
    }

    /// The next to go. Time does not change the order within a worth, so only the first of each is looked at.
    pub fn least(&self, clock: u64) -> Option<(Rank, BlobId)> {
        let next_worth = |&(rank, _): &(Rank, BlobId)| {
            let from = Rank { worth: Worth(rank.worth.0 + 1), used: 0, end: Reverse(usize::MAX) };
            self.0.range((from, BlobId(0))..).next().copied()
        };
        std::iter::successors(self.0.first().copied(), next_worth).min_by_key(|(rank, _)| rank.priority(clock))
    }
}

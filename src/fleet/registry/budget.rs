//! One budget for the RAM and disk tiers of all models. A model may take all that those used since it leave.

use std::cmp::Reverse;

use super::Served;
use super::state::{Phase, State};
use crate::storage::tiers::PerTier;

/// Returns what is left of `total`.
pub fn share_out<S: Served>(state: &mut State<S>, total: PerTier<u64>) -> PerTier<u64> {
    let mut entries: Vec<_> = state.entries.values_mut().collect();
    entries.sort_by_key(|entry| Reverse((entry.leases > 0 || entry.wanted_since().is_some(), entry.last_used)));
    let mut left = total;
    for entry in entries {
        if let Phase::Loaded(service) = &entry.phase {
            let engines = service.engines();
            let count = engines.len() as u64;
            let each = PerTier { ram: left.ram / count, disk: left.disk / count };
            let has_changed = entry.tier_limit.replace(each) != Some(each);
            for engine in engines {
                if has_changed {
                    engine.limit_tiers(each);
                }
                let used = engine.tier_bytes();
                left.ram -= used.ram.min(each.ram);
                left.disk -= used.disk.min(each.disk);
            }
        }
        let replicas = entry.conversations.as_mut().map_or(&mut [][..], |kept| &mut kept.replicas);
        for parked in replicas.iter_mut().flatten() {
            if parked.ram_bytes() > left.ram {
                parked.trim(left.ram);
            }
            left.ram = left.ram.saturating_sub(parked.ram_bytes());
        }
    }
    left
}

//! A cache without a device: its model sleeps, or has made room for another.

use super::{Cache, Config};

impl Cache {
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Gives the RAM tier another size, and drops what no longer fits.
    pub fn limit_ram(&mut self, bytes: u64) {
        self.config.ram_bytes = bytes;
        self.trim_ram();
    }

    /// The same for the disk tier.
    pub fn limit_disk(&mut self, bytes: u64) {
        self.config.disk_bytes = bytes;
        self.trim_disk();
    }

    /// Moves every blob to RAM, as far as that has room. No sequence may hold a page, and none can until
    /// [`Self::return_to_device`].
    pub fn leave_device(&mut self) {
        for group in 0..self.config.pools.len() {
            assert_eq!(self.store.available(group), self.config.pools[group].pages, "a sequence holds a page");
            for _ in 0..self.config.pools[group].pages {
                self.allocate(group);
            }
        }
    }

    /// Takes empty pools, which have the same groups and page sizes as before, and any number of pages.
    pub fn return_to_device(&mut self, config: Config) {
        self.store.replace_pools(&config.pools);
        self.config = config;
        self.trim_ram();
        self.trim_disk();
    }
}

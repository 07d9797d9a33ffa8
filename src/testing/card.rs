//! For tests: the CPU under another name, with a memory of any size and steps that can be watched or made to fail.

use std::sync::Arc;

use crate::backend::select::DeviceId;
use crate::backend::{Backend, Device, DeviceInfo, Limits, Results, Ticket};
use crate::error::Result;
use crate::program::{PageId, Program, Step};

type Hook = Arc<dyn Fn(usize) -> Result<()> + Send + Sync>;

pub struct Card {
    info: DeviceInfo,
    free: u64,
    hook: Hook,
}

struct Loaded {
    inner: Box<dyn Backend>,
    layers: usize,
    is_host: bool,
    hook: Hook,
}

impl Card {
    /// A `free` of 0 is unknown. Before each step, `hook` gets the number of attention layers in the step's program.
    pub fn boxed(id: &str, free: u64, hook: impl Fn(usize) -> Result<()> + Send + Sync + 'static) -> Box<dyn Device> {
        let info = DeviceInfo { id: id.into(), description: String::new(), hardware: true };
        Box::new(Self { info, free, hook: Arc::new(hook) })
    }
}

impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_host(&self) -> bool {
        self.info.id == "cpu"
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.free).filter(|&free| free > 0)
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let inner = DeviceId::Cpu.open(Some(1))?.load(program, limits)?;
        Ok(Box::new(Loaded {
            inner,
            layers: program.cache.layers.len(),
            is_host: self.is_host(),
            hook: self.hook.clone(),
        }))
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        (self.hook)(self.layers)?;
        self.inner.submit(step)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        self.inner.wait(ticket)
    }

    fn overlaps_steps(&self) -> bool {
        !self.is_host
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.inner.copy_page(group, from, to)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.inner.read_pages(group, pages, out)
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.inner.write_pages(group, pages, data)
    }
}

//! The cache's pools. A page is in its portable form, except that each head's quantised codes come before its scales, so
//! that they can be loaded in aligned pieces.

use super::driver::{Memory, Stream};
use super::params::{Cells, States};
use crate::backend::Limits;
use crate::error::{Result, ensure};
use crate::program::{CacheSpec, CacheType, PAGE_CELLS, PageId};

/// A quantised block starts with an f16.
const SCALE_BYTES: usize = 2;

pub struct Pools {
    spec: CacheSpec,
    types: CacheType,
    /// Each group's pool and the size of its pages.
    pools: Vec<(Memory, usize)>,
}

impl Pools {
    pub fn new(stream: &Stream, spec: &CacheSpec, limits: &Limits) -> Result<Self> {
        let pool = |(group, &pages): (usize, &usize)| {
            let page_bytes = spec.page_bytes(group, limits.cache_type);
            let memory = Memory::new(&stream.context, pages.saturating_mul(page_bytes))?;
            // A saved page includes its unused cells, which must not show what the memory held before.
            stream.fill(memory.address, memory.bytes, 0)?;
            Ok((memory, page_bytes))
        };
        let pools = limits.pages.iter().enumerate().map(pool).collect::<Result<_>>()?;
        Ok(Self { spec: spec.clone(), types: limits.cache_type, pools })
    }

    /// A layer's keys and values.
    pub fn cells(&self, layer: usize) -> [Cells; 2] {
        let own = self.spec.layers[layer];
        let ranges = self.spec.layer_bytes(layer, self.types);
        let (memory, page_bytes) = &self.pools[own.group];
        [0, 1].map(|half| Cells {
            first: memory.address + ranges[half].start as u64,
            page_bytes: *page_bytes as u64,
            head_bytes: (ranges[half].len() / own.kv_heads) as u32,
            kind: CacheType::number_of(own.dtypes(self.types)[half]) as u32,
        })
    }

    pub fn states(&self, state: usize) -> States {
        let group = self.spec.recurrent_group().expect("a program with states has a recurrent group");
        let (memory, page_bytes) = &self.pools[group];
        States {
            first: memory.address + 4 * self.spec.state_floats(state).start as u64,
            page_floats: *page_bytes as u64 / 4,
        }
    }

    fn address(&self, group: usize, page: PageId) -> Result<u64> {
        let (memory, page_bytes) = &self.pools[group];
        ensure!(page.index() * page_bytes < memory.bytes, "page {} is outside the pool of group {group}", page.0);
        Ok(memory.address + (page.index() * page_bytes) as u64)
    }

    pub fn copy(&self, stream: &Stream, group: usize, from: PageId, to: PageId) -> Result<()> {
        if from == to {
            return Ok(());
        }
        stream.copy(self.address(group, to)?, self.address(group, from)?, self.pools[group].1)
    }

    pub fn read(&self, stream: &Stream, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        for (&page, out) in pages.iter().zip(out.chunks_exact_mut(self.pools[group].1)) {
            stream.download(out, self.address(group, page)?)?;
            self.reorder(group, out, |head, block_bytes, blocks| {
                let code_bytes = block_bytes - SCALE_BYTES;
                let (codes, scales) = head.split_at(head.len() / block_bytes * code_bytes);
                for (scale, codes) in scales.chunks(SCALE_BYTES).zip(codes.chunks(code_bytes)) {
                    blocks.extend(scale.iter().chain(codes));
                }
            });
        }
        Ok(())
    }

    pub fn write(&self, stream: &Stream, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        for (&page, data) in pages.iter().zip(data.chunks_exact(self.pools[group].1)) {
            let mut data = std::borrow::Cow::Borrowed(data);
            if self.types != CacheType::F16 {
                self.reorder(group, data.to_mut(), |blocks, block_bytes, head| {
                    for part in [SCALE_BYTES..block_bytes, 0..SCALE_BYTES] {
                        for block in blocks.chunks(block_bytes) {
                            head.extend(&block[part.clone()]);
                        }
                    }
                });
            }
            stream.upload(self.address(group, page)?, &data)?;
        }
        Ok(())
    }

    /// Replaces each head's quantised cells in a page with what `convert` makes of them and their blocks' size.
    fn reorder(&self, group: usize, page: &mut [u8], convert: impl Fn(&[u8], usize, &mut Vec<u8>)) {
        let mut converted = Vec::new();
        for (index, layer) in self.spec.layers.iter().enumerate().filter(|(_, layer)| layer.group == group) {
            let halves = self.spec.stored(index, self.types);
            for (range, dtype) in halves.filter(|half| !half.1.is_float()) {
                for head in page[range].chunks_exact_mut(PAGE_CELLS * dtype.row_bytes(layer.head_dim)) {
                    converted.clear();
                    convert(head, dtype.block_bytes(), &mut converted);
                    head.copy_from_slice(&converted);
                }
            }
        }
    }
}

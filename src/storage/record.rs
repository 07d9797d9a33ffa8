//! Little-endian records in sections, each ending with the XXH3-64 of its bytes: what slot files and the disk tier
//! are made of.

use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::identity::Identity;
use crate::Token;
use crate::cache::Mark;
use crate::program::PAGE_CELLS;

pub struct Writer {
    out: BufWriter<File>,
    hash: Xxh3,
    pub written: u64,
}

impl Writer {
    /// A file that only its owner can read, since it holds what users wrote.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create(true).truncate(true).open(path).map(Self::new)
    }

    /// Adds sections to a file that exists.
    pub fn append(path: &Path) -> io::Result<Self> {
        OpenOptions::new().append(true).open(path).map(Self::new)
    }

    fn new(file: File) -> Self {
        Self { out: BufWriter::with_capacity(1 << 16, file), hash: Xxh3::new(), written: 0 }
    }

    pub fn file(&self) -> &File {
        self.out.get_ref()
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.written += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    pub fn u32(&mut self, value: usize) -> io::Result<()> {
        self.bytes(&u32::try_from(value).map_err(io::Error::other)?.to_le_bytes())
    }

    pub fn u64(&mut self, value: u64) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    pub fn tokens(&mut self, tokens: &[Token]) -> io::Result<()> {
        self.u32(tokens.len())?;
        self.bytes(&tokens.iter().flat_map(|token| token.0.to_le_bytes()).collect::<Vec<_>>())
    }

    pub fn mark(&mut self, mark: Option<Mark>) -> io::Result<()> {
        self.u32(MARKS.iter().position(|known| *known == mark).expect("every mark has a code"))
    }

    /// A page whose cells from `cells` on are written as zeros: they may hold another conversation's.
    pub fn page(&mut self, identity: &Identity, group: usize, cells: usize, page: &[u8]) -> io::Result<()> {
        if cells == PAGE_CELLS || identity.spec.recurrent_group() == Some(group) {
            return self.bytes(page);
        }
        let mut page = page.to_vec();
        for (index, layer) in identity.spec.layers.iter().enumerate().filter(|(_, layer)| layer.group == group) {
            for half in identity.spec.layer_bytes(index, identity.types) {
                let head = half.len() / layer.kv_heads;
                for bytes in page[half].chunks_mut(head) {
                    bytes[head / layer.page_entries() * (cells / layer.entry_cells())..].fill(0);
                }
            }
        }
        self.bytes(&page)
    }

    pub fn end_section(&mut self) -> io::Result<()> {
        self.u64(self.hash.digest())?;
        self.hash.reset();
        Ok(())
    }

    pub fn finish(self) -> io::Result<File> {
        self.out.into_inner().map_err(io::IntoInnerError::into_error)
    }
}

const MARKS: [Option<Mark>; 3] = [None, Some(Mark::Periodic), Some(Mark::Boundary)];

pub struct Reader {
    input: BufReader<File>,
    hash: Xxh3,
    pub size: u64,
    left: u64,
}

pub fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged ({what})"))
}

impl Reader {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        Ok(Self { input: BufReader::new(file), hash: Xxh3::new(), size, left: size })
    }

    /// Nothing is allocated for more than the file has.
    pub fn bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let cut = || io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short or damaged");
        self.left = self.left.checked_sub(length as u64).ok_or_else(cut)?;
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes)?;
        self.hash.update(&bytes);
        Ok(bytes)
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into().expect("it has N bytes"))
    }

    pub fn u32(&mut self) -> io::Result<usize> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    pub fn u64(&mut self) -> io::Result<u64> {
        Ok(u64::from_le_bytes(self.array()?))
    }

    pub fn tokens(&mut self) -> io::Result<Vec<Token>> {
        let count = self.u32()?;
        let bytes = self.bytes(count.saturating_mul(4))?;
        Ok(bytes.as_chunks().0.iter().map(|&bytes| Token(u32::from_le_bytes(bytes))).collect())
    }

    pub fn mark(&mut self) -> io::Result<Option<Mark>> {
        MARKS.get(self.u32()?).copied().ok_or_else(|| damaged("an unknown kind of checkpoint"))
    }

    pub fn end_section(&mut self) -> io::Result<()> {
        let found = self.hash.digest();
        let stored = self.u64()?;
        self.hash.reset();
        // A fuzzer cannot mend a checksum, and would never get past one.
        if found == stored || cfg!(fuzzing) { Ok(()) } else { Err(damaged("a checksum is wrong")) }
    }
}

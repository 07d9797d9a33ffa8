//! The format of the disk tier's index, which docs/cache.md gives.

use std::path::Path;
use std::{fs, io};

use super::record::{Reader, Writer, damaged};
use crate::cache::{BlobId, Index, IndexNode, Namespace, Owners, StoredPage};

const MAGIC: &[u8; 4] = b"SGNI";
const VERSION: usize = 2;

/// A whole index replaces the file by a rename, and any other is added to it. After a failure the next must be whole.
pub fn write(path: &Path, index: &Index) -> io::Result<()> {
    if !index.is_whole {
        return write_section(Writer::append(path)?, index);
    }
    let partial = path.with_extension("partial");
    let write = |mut out: Writer| {
        out.bytes(MAGIC)?;
        out.u32(VERSION)?;
        write_section(out, index)?;
        fs::rename(&partial, path)
    };
    Writer::create(&partial).and_then(write).inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn write_section(mut out: Writer, index: &Index) -> io::Result<()> {
    out.u32(index.nodes.len())?;
    for (number, IndexNode { parent, namespace, tokens, mark, owners, used, blobs }) in &index.nodes {
        out.u32(*number)?;
        out.u32(*parent)?;
        out.u64(namespace.0)?;
        out.tokens(tokens)?;
        out.mark(*mark)?;
        for word in owners.0 {
            out.u64(word)?;
        }
        out.u64(*used)?;
        out.u32(blobs.len())?;
        for StoredPage { group, end, blob } in blobs {
            out.u32(*group)?;
            out.u32(*end)?;
            out.u64(blob.0)?;
        }
    }
    out.end_section()?;
    out.finish().map(drop)
}

pub fn read(path: &Path) -> io::Result<Index> {
    let mut input = Reader::open(path)?;
    let magic = input.array()?;
    let version = input.u32()?;
    if &magic != MAGIC || !(1..=VERSION).contains(&version) {
        return Err(damaged("its header is wrong"));
    }
    let mut index = read_section(&mut input, version)?;
    // The file ends, or a crash has cut its last section short.
    while let Ok(changes) = read_section(&mut input, version) {
        index.amend(changes);
    }
    Ok(index)
}

fn read_section(input: &mut Reader, version: usize) -> io::Result<Index> {
    let mut index = Index::default();
    for place in 1..=input.u32()? {
        let number = if version == 1 { place } else { input.u32()? };
        let parent = input.u32()?;
        let namespace = if version == 1 { Namespace::BASE } else { Namespace(input.u64()?) };
        let tokens = input.tokens()?;
        let mark = input.mark()?;
        let owners = Owners([input.u64()?, input.u64()?, input.u64()?, input.u64()?]);
        let used = input.u64()?;
        let mut blobs = Vec::new();
        for _ in 0..input.u32()? {
            blobs.push(StoredPage { group: input.u32()?, end: input.u32()?, blob: BlobId(input.u64()?) });
        }
        index.nodes.insert(number, IndexNode { parent, namespace, tokens, mark, owners, used, blobs });
    }
    input.end_section().map(|()| index)
}

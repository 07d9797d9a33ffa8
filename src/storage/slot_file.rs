//! The slot file's format, which docs/cache.md gives, and the tokens of llama-server's.

use std::io;
use std::sync::Arc;

use super::Page;
use super::identity::Identity;
use super::record::{Reader, Writer, damaged};
use crate::Token;
use crate::cache::{Mark, Namespace, Snapshot, StoredPage};
use crate::program::PAGE_CELLS;

const MAGIC: [u8; 4] = *b"SGNS";
/// Version 2 has a namespace after the tokens. A state without adapters is written as version 1.
const VERSION: usize = 2;
const LLAMA_MAGIC: [u8; 4] = *b"qsgg";
/// In llama-server's files, this in place of the first token starts a packed list.
const LLAMA_NULL: Token = Token(u32::MAX);
const LLAMA_PACKED_VERSION: u32 = 1;
/// The target and a draft model.
const MOST_MODELS: usize = 2;

pub enum Contents {
    /// The target's snapshot, then the draft model's if that is still the same, and the number of checkpoints that
    /// were damaged and left out.
    State(Vec<Snapshot<Page>>, usize),
    /// From llama-server, whose state is of no use here.
    Tokens(Vec<Token>),
}

/// A section of pages, with the index of its model and, for a checkpoint, where that is.
pub type Section<'a, B> = (usize, Option<(usize, Mark)>, &'a [StoredPage<B>]);

/// In the order of the file: each model's state, and then each one's checkpoints.
pub fn sections<B>(snapshots: &[Snapshot<B>]) -> impl Iterator<Item = Section<'_, B>> {
    let states = snapshots.iter().enumerate().map(|(model, snapshot)| (model, None, &snapshot.state[..]));
    states.chain(snapshots.iter().enumerate().flat_map(|(model, snapshot)| {
        snapshot.checkpoints.iter().map(move |(position, mark, pages)| (model, Some((*position, *mark)), &pages[..]))
    }))
}

/// The snapshots are of the same tokens. `next_page` gives the bytes of each piece of their [`sections`] in turn.
pub fn write<B>(
    out: &mut Writer,
    identities: &[Identity],
    snapshots: &[Snapshot<B>],
    mut next_page: impl FnMut() -> io::Result<Page>,
) -> io::Result<()> {
    out.bytes(&MAGIC)?;
    let Snapshot { namespace, tokens, .. } = &snapshots[0];
    let version = if *namespace == Namespace::BASE { 1 } else { VERSION };
    out.u32(version)?;
    out.tokens(tokens)?;
    if version > 1 {
        out.u64(namespace.0)?;
    }
    out.end_section()?;

    out.u32(snapshots.len())?;
    for (identity, snapshot) in identities.iter().zip(snapshots) {
        out.bytes(&identity.fingerprint.to_le_bytes())?;
        out.u32(identity.type_names().len())?;
        out.bytes(identity.type_names().as_bytes())?;
        out.u32(snapshot.checkpoints.len())?;
    }
    out.end_section()?;

    for (model, checkpoint, pages) in sections(snapshots) {
        if let Some((position, mark)) = checkpoint {
            out.u32(position)?;
            out.mark(Some(mark))?;
        }
        out.u32(pages.len())?;
        for &StoredPage { group, end, .. } in pages {
            let page = next_page()?;
            [group, end, page.len()].into_iter().try_for_each(|number| out.u32(number))?;
            out.page(&identities[model], group, (end - 1) % PAGE_CELLS + 1, &page)?;
        }
        out.end_section()?;
    }
    Ok(())
}

/// What a file says of one of its models.
struct Header {
    fingerprint: u128,
    types: Vec<u8>,
    checkpoints: usize,
}

impl Header {
    fn read(input: &mut Reader) -> io::Result<Self> {
        let fingerprint = u128::from_le_bytes(input.array()?);
        let length = input.u32()?;
        Ok(Self { fingerprint, types: input.bytes(length)?, checkpoints: input.u32()? })
    }

    fn check(&self, identity: &Identity) -> io::Result<()> {
        let saved = self.types.escape_ascii();
        let own = identity.type_names();
        if self.fingerprint != identity.fingerprint {
            Err(io::Error::other("it was saved with another model, or with other RoPE settings"))
        } else if self.types != own.as_bytes() {
            Err(io::Error::other(format!("it was saved with the cache types {saved}, and -ctk and -ctv are {own}")))
        } else {
            Ok(())
        }
    }
}

/// `admit` may refuse the tokens before any state is read.
pub fn read(
    input: &mut Reader,
    identities: &[Identity],
    admit: impl FnOnce(&[Token]) -> io::Result<()>,
) -> io::Result<Contents> {
    let refuse = |message: String| Err(io::Error::other(message));
    let magic = input.array()?;
    let version = input.u32()?;
    let tokens = match magic {
        LLAMA_MAGIC => {
            return unpack(input.tokens()?).and_then(|tokens| admit(&tokens).map(|()| Contents::Tokens(tokens)));
        }
        MAGIC if (1..=VERSION).contains(&version) => input.tokens()?,
        MAGIC => return refuse(format!("it is damaged, or of version {version}, which needs a newer segno")),
        _ => return refuse("it is not a slot file, or is damaged".into()),
    };
    let namespace = if version > 1 { Namespace(input.u64()?) } else { Namespace::BASE };
    input.end_section()?;
    let count = input.u32()?;
    if !(1..=MOST_MODELS).contains(&count) {
        return Err(damaged("its number of models is wrong"));
    }
    let headers = (0..count).map(|_| Header::read(input)).collect::<io::Result<Vec<_>>>()?;
    input.end_section()?;
    headers[0].check(&identities[0])?;
    admit(&tokens)?;

    // Another draft model's state is passed over, and the present one computes its own.
    let kept: Vec<_> =
        headers.iter().zip(identities).map_while(|(header, own)| header.check(own).ok().map(|()| own)).collect();
    let mut snapshots = Vec::new();
    for model in 0..count {
        let state = pages(input, kept.get(model).copied(), tokens.len())?;
        input.end_section()?;
        snapshots.extend(kept.get(model).map(|_| Snapshot {
            namespace,
            tokens: tokens.clone(),
            state,
            checkpoints: Vec::new(),
        }));
    }
    let mut dropped = headers[..kept.len()].iter().map(|header| header.checkpoints).sum();
    for model in (0..kept.len()).flat_map(|model| std::iter::repeat_n(model, headers[model].checkpoints)) {
        // Where the framing is damaged, nothing after it can be found.
        let Ok(checkpoint) = checkpoint(input, kept[model], tokens.len()) else { break };
        if input.end_section().is_ok() {
            snapshots[model].checkpoints.push(checkpoint);
            dropped -= 1;
        }
    }
    Ok(Contents::State(snapshots, dropped))
}

fn checkpoint(
    input: &mut Reader,
    identity: &Identity,
    tokens: usize,
) -> io::Result<(usize, Mark, Vec<StoredPage<Page>>)> {
    match (input.u32()?, input.mark()?) {
        (at, Some(mark)) if at <= tokens => Ok((at, mark, pages(input, Some(identity), tokens)?)),
        _ => Err(damaged("a checkpoint lies outside the sequence")),
    }
}

/// Without an identity they are read past.
fn pages(input: &mut Reader, identity: Option<&Identity>, tokens: usize) -> io::Result<Vec<StoredPage<Page>>> {
    let mut pages = Vec::new();
    for _ in 0..input.u32()? {
        let group = input.u32()?;
        let end = input.u32()?;
        let length = input.u32()?;
        let fits = |own: &Identity| group < own.spec.groups.len() && length == own.page_bytes(group);
        if !(1..=tokens).contains(&end) || !identity.is_none_or(fits) {
            return Err(damaged("a page does not belong to the sequence"));
        }
        let blob = Arc::new(input.bytes(length)?);
        pages.extend(identity.map(|_| StoredPage { group, end, blob }));
    }
    Ok(pages)
}

/// The packed form is a null token, a version, a count, the tokens, and the number of images.
fn unpack(words: Vec<Token>) -> io::Result<Vec<Token>> {
    let [LLAMA_NULL, rest @ ..] = &words[..] else { return Ok(words) };
    let [Token(LLAMA_PACKED_VERSION), Token(count), rest @ ..] = rest else {
        return Err(io::Error::other("its tokens are packed in a version of llama-server's that is not known"));
    };
    match rest.split_at_checked(*count as usize) {
        Some((tokens, [] | [Token(0), ..])) => Ok(tokens.to_vec()),
        Some(_) => Err(io::Error::other("it is llama-server's and holds images, which cannot be computed again")),
        None => Err(damaged("it has fewer tokens than it says")),
    }
}

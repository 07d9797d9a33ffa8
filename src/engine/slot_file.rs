//! The slot file's format, which docs/cache.md gives, and the tokens of llama-server's.

use std::io;
use std::sync::Arc;

use super::identity::Identity;
use super::record::{Reader, Writer, damaged};
use super::tiers::Page;
use crate::Token;
use crate::cache::{Mark, Piece, Snapshot};
use crate::program::PAGE_CELLS;

const MAGIC: [u8; 4] = *b"SGNS";
const VERSION: usize = 1;
const LLAMA_MAGIC: [u8; 4] = *b"qsgg";
/// In llama-server's files, this in place of the first token starts a packed list.
const LLAMA_NULL: Token = Token(u32::MAX);
const LLAMA_PACKED_VERSION: u32 = 1;

pub enum Contents {
    /// With the number of checkpoints that were damaged and left out.
    State(Snapshot<Page>, usize),
    /// From llama-server, whose state is of no use here.
    Tokens(Vec<Token>),
}

/// `next_page` gives the bytes of each of the snapshot's pieces in turn.
pub fn write<B>(
    out: &mut Writer,
    identity: &Identity,
    snapshot: &Snapshot<B>,
    mut next_page: impl FnMut() -> io::Result<Page>,
) -> io::Result<()> {
    out.bytes(&MAGIC)?;
    out.u32(VERSION)?;
    out.tokens(&snapshot.tokens)?;
    out.end_section()?;

    out.bytes(&identity.fingerprint.to_le_bytes())?;
    out.u32(identity.type_names().len())?;
    out.bytes(identity.type_names().as_bytes())?;
    out.u32(snapshot.checkpoints.len())?;
    out.end_section()?;

    let mut section = |out: &mut Writer, pieces: &[Piece<B>]| {
        out.u32(pieces.len())?;
        for &Piece { group, end, .. } in pieces {
            out.u32(group)?;
            out.u32(end)?;
            out.page(identity, group, (end - 1) % PAGE_CELLS + 1, &next_page()?)?;
        }
        out.end_section()
    };
    section(out, &snapshot.state)?;
    for (position, mark, pieces) in &snapshot.checkpoints {
        out.u32(*position)?;
        out.mark(Some(*mark))?;
        section(out, pieces)?;
    }
    Ok(())
}

/// Refuses a file of more than `most` tokens before it reads any state.
pub fn read(input: &mut Reader, identity: &Identity, most: usize) -> io::Result<Contents> {
    let refuse = |message: String| Err(io::Error::other(message));
    let (magic, version) = (input.array()?, input.u32()?);
    let tokens = match magic {
        LLAMA_MAGIC => unpack(input.tokens()?)?,
        MAGIC if version == VERSION => input.tokens().and_then(|tokens| input.end_section().map(|()| tokens))?,
        MAGIC => return refuse(format!("it is damaged, or of version {version}, which needs a newer segno")),
        _ => return refuse("it is not a slot file, or is damaged".into()),
    };
    if tokens.len() > most {
        return refuse(format!("its {} tokens are too many for a context that holds {most}: raise -c", tokens.len()));
    }
    if magic == LLAMA_MAGIC {
        return Ok(Contents::Tokens(tokens));
    }

    let (fingerprint, length) = (u128::from_le_bytes(input.array()?), input.u32()?);
    let (types, count) = (input.bytes(length)?, input.u32()?);
    input.end_section()?;
    if fingerprint != identity.fingerprint {
        return refuse("it was saved with another model, or with other RoPE settings".into());
    }
    if types != identity.type_names().as_bytes() {
        let (saved, own) = (types.escape_ascii(), identity.type_names());
        return refuse(format!("it was saved with the cache types {saved}, and -ctk and -ctv are {own}"));
    }

    let state = pieces(input, identity, tokens.len())?;
    input.end_section()?;
    let mut checkpoints = Vec::new();
    for _ in 0..count {
        // Where the framing is damaged, nothing after it can be found.
        let Ok(checkpoint) = checkpoint(input, identity, tokens.len()) else { break };
        checkpoints.extend(input.end_section().ok().map(|()| checkpoint));
    }
    let dropped = count - checkpoints.len();
    Ok(Contents::State(Snapshot { tokens, state, checkpoints }, dropped))
}

fn checkpoint(input: &mut Reader, identity: &Identity, tokens: usize) -> io::Result<(usize, Mark, Vec<Piece<Page>>)> {
    match (input.u32()?, input.mark()?) {
        (position, Some(mark)) if position <= tokens => Ok((position, mark, pieces(input, identity, tokens)?)),
        _ => Err(damaged("a checkpoint lies outside the sequence")),
    }
}

fn pieces(input: &mut Reader, identity: &Identity, tokens: usize) -> io::Result<Vec<Piece<Page>>> {
    let mut pieces = Vec::new();
    for _ in 0..input.u32()? {
        let (group, end) = (input.u32()?, input.u32()?);
        if group >= identity.spec.groups.len() || !(1..=tokens).contains(&end) {
            return Err(damaged("a page lies outside the sequence"));
        }
        pieces.push(Piece { group, end, blob: Arc::new(input.bytes(identity.page_bytes(group))?) });
    }
    Ok(pieces)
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

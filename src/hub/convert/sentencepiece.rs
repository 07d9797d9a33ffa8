//! The few fields of SentencePiece's tokenizer.model that a GGUF file needs. The file is one protobuf message.

use crate::text::TokenKind;

pub struct Model {
    pub pieces: Vec<(String, f32, TokenKind)>,
    pub space_prefix: bool,
    /// Whether it was trained as BPE. The other kind, unigram, is not encoded by merging.
    pub is_bpe: bool,
}

enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
}

/// `None` if the bytes are not such a model.
pub fn parse(bytes: &[u8]) -> Option<Model> {
    let mut model = Model { pieces: Vec::new(), space_prefix: true, is_bpe: false };
    for (number, field) in fields(bytes)? {
        let (1..=3, Field::Bytes(message)) = (number, field) else { continue };
        let mut piece = (String::new(), 0.0, TokenKind::Normal);
        for (inner, field) in fields(message)? {
            match (number, inner, field) {
                (1, 1, Field::Bytes(text)) => piece.0 = str::from_utf8(text).ok()?.into(),
                (1, 2, Field::Bytes(score)) => piece.1 = f32::from_le_bytes(score.try_into().ok()?),
                (1, 3, Field::Integer(kind)) => piece.2 = TokenKind::from_code(kind as i32),
                (2, 3, Field::Integer(algorithm)) => model.is_bpe = algorithm == 2,
                (3, 3, Field::Integer(add_dummy_prefix)) => model.space_prefix = add_dummy_prefix != 0,
                _ => {}
            }
        }
        if number == 1 {
            model.pieces.push(piece);
        }
    }
    (!model.pieces.is_empty()).then_some(model)
}

fn fields(mut bytes: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let field = match key & 7 {
            0 => Field::Integer(varint(&mut bytes)?),
            1 => Field::Bytes(bytes.split_off(..8)?),
            2 => {
                let length = usize::try_from(varint(&mut bytes)?).ok()?;
                Field::Bytes(bytes.split_off(..length)?)
            }
            5 => Field::Bytes(bytes.split_off(..4)?),
            _ => return None,
        };
        fields.push((key >> 3, field));
    }
    Some(fields)
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..=last)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7F)))
}

//! Metadata values: their wire form, and their conversion to the types that callers want.

use std::fmt;

use serde::Serialize;

use super::cursor::Cursor;
use crate::error::{Result, bail, ensure};

/// The wire id of an array.
const ARRAY: u32 = 9;
/// Real files nest no arrays at all; the limit keeps a damaged one off the stack.
const MAX_NESTING: usize = 8;

/// Something that a GGUF header holds.
pub(super) trait Wire: Sized {
    /// The fewest bytes that one takes, against which counts are checked.
    const MIN_BYTES: usize;
    fn read(cursor: &mut Cursor) -> Result<Self>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! wire_numbers {
    ($($type:ty),+) => {$(
        impl Wire for $type {
            const MIN_BYTES: usize = size_of::<Self>();

            fn read(cursor: &mut Cursor) -> Result<Self> {
                cursor.array().map(Self::from_le_bytes)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )+};
}

wire_numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Wire for bool {
    const MIN_BYTES: usize = 1;

    fn read(cursor: &mut Cursor) -> Result<Self> {
        Ok(u8::read(cursor)? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Wire for String {
    const MIN_BYTES: usize = 8;

    /// Some published vocabularies hold a few broken characters, which must not make the model unusable.
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let len = cursor.count(1)?;
        Ok(String::from_utf8_lossy(cursor.take(len)?).into_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Wire> Wire for Vec<T> {
    const MIN_BYTES: usize = 8;

    fn read(cursor: &mut Cursor) -> Result<Self> {
        (0..cursor.count(T::MIN_BYTES)?).map(|_| T::read(cursor)).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        for item in self.iter() {
            item.write(out);
        }
    }
}

macro_rules! values {
    ($($variant:ident($type:ty) = $id:literal $name:literal,)+) => {
        #[derive(Debug, Clone, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Value {
            $($variant($type),)+
            Array(Array),
        }

        /// Items of one type, stored at their own width.
        #[derive(Debug, Clone, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Array {
            $($variant(Vec<$type>),)+
            Nested(Vec<Array>),
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(items))
                }
            }
        )+

        impl Value {
            /// Such as `u32` or `string[768]`.
            pub fn type_name(&self) -> String {
                match self {
                    $(Self::$variant(_) => $name.into(),)+
                    $(Self::Array(Array::$variant(items)) => format!("{}[{}]", $name, items.len()),)+
                    Self::Array(Array::Nested(items)) => format!("array[{}]", items.len()),
                }
            }
        }

        impl Wire for Value {
            const MIN_BYTES: usize = 5;

            fn read(cursor: &mut Cursor) -> Result<Self> {
                match u32::read(cursor)? {
                    $($id => Wire::read(cursor).map(Self::$variant),)+
                    ARRAY => Wire::read(cursor).map(Self::Array),
                    id => bail!("unknown metadata type {id}: the file is damaged, so download it again"),
                }
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => tagged($id, value, out),)+
                    Self::Array(array) => tagged(ARRAY, array, out),
                }
            }
        }

        impl Array {
            pub fn iter(&self) -> Box<dyn ExactSizeIterator<Item = Value> + '_> {
                match self {
                    $(Self::$variant(items) => Box::new(items.iter().cloned().map(Value::$variant)),)+
                    Self::Nested(items) => Box::new(items.iter().cloned().map(Value::Array)),
                }
            }
        }

        impl Wire for Array {
            const MIN_BYTES: usize = 12;

            fn read(cursor: &mut Cursor) -> Result<Self> {
                match u32::read(cursor)? {
                    $($id => Wire::read(cursor).map(Self::$variant),)+
                    ARRAY => {
                        ensure!(cursor.nesting < MAX_NESTING, "arrays nest more than {MAX_NESTING} deep: the file is damaged");
                        cursor.nesting += 1;
                        let items = Wire::read(cursor);
                        cursor.nesting -= 1;
                        items.map(Self::Nested)
                    }
                    id => bail!("unknown array type {id}: the file is damaged, so download it again"),
                }
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(items) => tagged($id, items, out),)+
                    Self::Nested(items) => tagged(ARRAY, items, out),
                }
            }
        }
    };
}

fn tagged(id: u32, value: &impl Wire, out: &mut Vec<u8>) {
    id.write(out);
    value.write(out);
}

values! {
    U8(u8) = 0 "u8",
    I8(i8) = 1 "i8",
    U16(u16) = 2 "u16",
    I16(i16) = 3 "i16",
    U32(u32) = 4 "u32",
    I32(i32) = 5 "i32",
    F32(f32) = 6 "f32",
    Bool(bool) = 7 "bool",
    String(String) = 8 "string",
    U64(u64) = 10 "u64",
    I64(i64) = 11 "i64",
    F64(f64) = 12 "f64",
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }
}

/// One short line, with control characters escaped.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const CHARS: usize = 72;
        const ITEMS: usize = 6;
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::F32(value) => write!(f, "{value:?}"),
            Self::F64(value) => write!(f, "{value:?}"),
            Self::String(text) => match text.char_indices().nth(CHARS) {
                Some((end, _)) => write!(f, "{:?}...", &text[..end]),
                None => write!(f, "{text:?}"),
            },
            Self::Array(array) => {
                let items: Vec<_> = array.iter().take(ITEMS).map(|item| item.to_string()).collect();
                write!(f, "[{}{}]", items.join(", "), if array.iter().len() > ITEMS { ", ..." } else { "" })
            }
            _ => write!(f, "{}", self.integer().unwrap_or_default()),
        }
    }
}

/// A type that metadata can be read as.
pub trait FromValue: Sized {
    /// What was wanted, for the error.
    fn expected() -> String;
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl FromValue for $type {
            fn expected() -> String {
                format!("an integer from {} to {}", Self::MIN, Self::MAX)
            }

            fn from_value(value: &Value) -> Option<Self> {
                value.integer()?.try_into().ok()
            }
        }
    )+};
}

integers!(u8, u32, u64, usize, i32);

impl FromValue for bool {
    fn expected() -> String {
        "a bool".into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(value) => Some(*value),
            _ => value.integer().filter(|n| (0..=1).contains(n)).map(|n| n == 1),
        }
    }
}

impl FromValue for f32 {
    fn expected() -> String {
        "a number".into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::F32(value) => Some(value),
            Value::F64(value) => Some(value as f32),
            _ => value.integer().map(|n| n as f32),
        }
    }
}

impl FromValue for String {
    fn expected() -> String {
        "a string".into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text.clone()) } else { None }
    }
}

/// A scalar reads as a list of one.
impl<T: FromValue> FromValue for Vec<T> {
    fn expected() -> String {
        format!("a list, each item {}", T::expected())
    }

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Array(array) => array.iter().map(|item| T::from_value(&item)).collect(),
            scalar => Some(vec![T::from_value(scalar)?]),
        }
    }
}

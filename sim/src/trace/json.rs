//! Splits the lines of a JSON Lines file. A nested field is named by its path: `request.ip`.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::row::Row;

/// Fields nested deeper than this are not looked at.
const MAX_DEPTH: usize = 8;

/// Fills `row` with the fields that `wanted` names, each in its column.
pub(super) fn split(line: &[u8], wanted: &[(usize, String)], row: &mut Row) -> Result<(), String> {
    row.clear();
    walk(line, &mut |path, value| {
        for (column, _) in wanted
            .iter()
            .filter(|(_, name)| name.eq_ignore_ascii_case(path))
        {
            row.set(*column, text(value).as_bytes());
        }
    })
}

/// Shows `field` the path and value of every field of the object on `line`.
pub(super) fn walk(line: &[u8], field: &mut dyn FnMut(&str, &RawValue)) -> Result<(), String> {
    let mut parser = serde_json::Deserializer::from_slice(line);
    parser
        .deserialize_map(Walk {
            prefix: "",
            depth: 0,
            field,
        })
        .and_then(|()| parser.end())
        .map_err(|error| format!("not one JSON object (see column {})", error.column()))
}

/// A value as text. Of an array, such as a logged header, it is the first element.
fn text(value: &RawValue) -> Cow<'_, str> {
    let raw = value.get();
    match raw.as_bytes().first() {
        Some(b'"') => serde_json::from_str(raw).map_or(Cow::Borrowed(raw), |Text(text)| text),
        Some(b'[') => match serde_json::from_str::<Vec<&RawValue>>(raw).as_deref() {
            Ok([first, ..]) if !first.get().starts_with('[') => text(first),
            _ => Cow::Borrowed(""),
        },
        Some(b'n') => Cow::Borrowed(""),
        _ => Cow::Borrowed(raw),
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Walk<'a> {
    prefix: &'a str,
    depth: usize,
    field: &'a mut dyn FnMut(&str, &RawValue),
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut nested = String::new();
        while let Some((Text(name), value)) = object.next_entry::<Text, &RawValue>()? {
            let path = if self.depth == 0 {
                &*name
            } else {
                nested.clear();
                nested.extend([self.prefix, ".", &name]);
                &nested
            };
            if !value.get().starts_with('{') {
                (self.field)(path, value);
            } else if self.depth < MAX_DEPTH {
                let inner = Walk {
                    prefix: path,
                    depth: self.depth + 1,
                    field: self.field,
                };
                value
                    .deserialize_map(inner)
                    .map_err(serde::de::Error::custom)?;
            }
        }
        Ok(())
    }
}

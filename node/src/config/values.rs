//! Kinds of value that several tables have.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Deserializer, de};

/// An address to listen on. The only name that it takes is `localhost`, which needs no DNS.
pub(crate) fn listen<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: From<SocketAddr>,
{
    let text = String::deserialize(from)?;
    let numeric = text.trim().to_ascii_lowercase();
    let address = match numeric.strip_prefix("localhost:") {
        Some(port) => format!("127.0.0.1:{port}").parse(),
        None => numeric.parse::<SocketAddr>(),
    };
    address.map(T::from).map_err(|_| {
        de::Error::custom(format!(
            "{text:?} is not an IP address and port, such as \"127.0.0.1:PORT\" for this machine \
             alone or \"0.0.0.0:PORT\" for every interface"
        ))
    })
}

/// An array of strings, or one string that `split` takes apart, as an environment variable has.
pub(crate) fn list<'de, D: Deserializer<'de>>(
    from: D,
    split: fn(&str) -> Vec<&str>,
) -> Result<Vec<String>, D::Error> {
    struct List(fn(&str) -> Vec<&str>);

    impl<'de> de::Visitor<'de> for List {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string or a list of strings")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            Ok(self.0(text).into_iter().map(str::to_owned).collect())
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
        }
    }

    let items = from.deserialize_any(List(split))?;
    Ok(items.iter().map(|item| item.trim().to_owned()).collect())
}

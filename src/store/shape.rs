//! Families of keys: a route, or else the keys of one shape, such as `session:*`.

use super::routes::RouteId;

pub const LONGEST_SHAPE: usize = 64;
const MOST_WORDS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FamilyName {
    Route(RouteId),
    /// Printable ASCII that ends in `*`.
    Shape(Box<[u8]>),
}

impl FamilyName {
    /// The keys that start with `prefix`.
    pub(super) fn starting_with(prefix: &[u8]) -> FamilyName {
        FamilyName::Shape([prefix, b"*"].concat().into())
    }
}

/// Ever shorter prefixes of a key: its leading words, the first of them, and nothing. The words end where
/// something that looks like an id begins. An id can look like a word too, as in `user:alice:cart`, so a
/// shape that is rare belongs with the next wider one.
pub fn shapes_of(key: &[u8]) -> [&[u8]; 3] {
    let (mut end, mut first, mut words) = (0, 0, 0);
    for part in key[..key.len().min(LONGEST_SHAPE)].split_inclusive(u8::is_ascii_punctuation) {
        let Some((_, text)) = part.split_last().filter(|(last, _)| last.is_ascii_punctuation()) else {
            break;
        };
        let letters = text.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        // Up to the first word, a number is a version, as in `:1:cart:` or `oauth2:`.
        let digits = if words == 0 { 2 } else { 0 };
        if words == MOST_WORDS
            || text.len() > letters + digits
            || !text[letters..].iter().all(u8::is_ascii_digit)
        {
            break;
        }
        end += part.len();
        words += usize::from(letters > 1 || (letters == 1 && text.len() == 1));
        if words == 1 && first == 0 {
            first = end;
        }
    }
    [if first == 0 { 0 } else { end }, first, 0].map(|len| &key[..len])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_ends_where_an_id_begins() {
        for (key, shape, first) in [
            ("session:9f86d081", "session:", "session:"),
            ("city:Paris", "city:", "city:"),
            ("u:17", "u:", "u:"),
            ("shop:user:17:cart", "shop:user:", "shop:"),
            (":1:views.decorators.cache.cache_page.9f86", ":1:views.decorators.cache.", ":1:views."),
            ("v2/oauth2/token/9f86", "v2/oauth2/token/", "v2/oauth2/"),
            ("login:alice@example.com", "login:alice@example.", "login:"),
            ("9f86d081:size", "", ""),
            ("17:size", "", ""),
            ("key17", "", ""),
            ("caf\u{e9}:17", "", ""),
        ] {
            assert_eq!(shapes_of(key.as_bytes()), [shape, first, ""].map(str::as_bytes), "{key}");
        }
    }
}

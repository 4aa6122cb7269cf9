//! Sizes, durations, numbers and words, as the file, the variables and the flags spell them.
//!
//! Each error is the fix. None repeats the text, which may be a secret in the wrong place.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::table::suggest;

pub type Result<T> = std::result::Result<T, String>;

const LONGEST_LIFETIME: Duration = Duration::from_secs(10 * 365 * 86_400);
const LONGEST_DELAY: Duration = Duration::from_secs(3600);

/// Bytes. `MB` and `MiB` are the same, as they are to memcached. A bare number counts `bare_unit`s.
pub fn size_in(bare_unit: u64, text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().with_default_factor(bare_unit).parse_size(text);
    bytes
        .ok()
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or("write a size such as \"64MiB\" or \"1.5GiB\"".into())
}

pub fn size(text: &str) -> Result<usize> {
    size_in(1, text)
}

pub fn show_size(bytes: usize) -> impl Display {
    indicatif::BinaryBytes(bytes as u64)
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could be minutes or months; write \"5m\" or \"5months\"".into());
    }
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    parsed.ok_or("write a duration such as \"750ms\", \"30s\", \"5m\", \"12h\" or \"7d\"".into())
}

/// How long something is kept.
pub fn lifetime(text: &str) -> Result<Duration> {
    let lifetime = duration(text)?;
    let fits = (Duration::from_secs(1)..=LONGEST_LIFETIME).contains(&lifetime);
    fits.then_some(lifetime).ok_or("write a duration from 1s to 3650d, such as \"5m\"".into())
}

pub fn lifetime_or_off(text: &str) -> Result<Option<Duration>> {
    if switch(text) == Ok(false) || duration(text) == Ok(Duration::ZERO) {
        return Ok(None);
    }
    lifetime(text).map(Some)
}

/// How old something may be. With zero, it is always too old.
pub fn age(text: &str) -> Result<Duration> {
    let age = duration(text)?;
    (age <= LONGEST_LIFETIME).then_some(age).ok_or("write a duration from 0 to 3650d, such as \"5s\"".into())
}

/// How long something is waited for.
pub fn delay(text: &str) -> Result<Duration> {
    let delay = duration(text)?;
    if text.parse::<f64>().is_ok_and(|seconds| seconds > 60.0) {
        return Err(format!("a bare number is seconds; write \"{text}ms\" or \"{text}s\""));
    }
    let fits = (Duration::from_millis(1)..=LONGEST_DELAY).contains(&delay);
    fits.then_some(delay).ok_or("write a duration from 1ms to 1h, such as \"2s\"".into())
}

pub fn number<T: FromStr + PartialOrd + Display>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Result<T> + Clone
where
    RangeInclusive<T>: Clone,
{
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
    }
}

pub fn switch(text: &str) -> Result<bool> {
    match &*text.to_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

pub fn one_of<T: Copy>(choices: &[(&str, T)], text: &str) -> Result<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    chosen.map(|(_, value)| *value).ok_or_else(|| format!("unknown value; {}", suggest(text, &names())))
}

pub fn not_empty(text: &str) -> Result<String> {
    if text.is_empty() { Err("this is empty; give it a value".into()) } else { Ok(text.into()) }
}

/// For optional settings, which `${NAME:-}` can then leave out.
pub fn unless_empty(text: &str) -> Result<Option<String>> {
    Ok(not_empty(text).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_megabyte_is_binary() {
        for text in ["512MB", "512MiB", "512m", "512 mb", "0.5GB", "536870912"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
        for text in ["", "-1MB", "1,5GB", "lots", "99EB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_number_is_seconds() {
        for text in ["300", "300.0", "5m", "5 minutes", "5MIN", "4m 60s", "300000ms"] {
            assert_eq!(lifetime(text), Ok(Duration::from_secs(300)), "{text}");
        }
        for text in ["", "0", "-5", "999ms", "inf", "NaN", "5M", "11years", "5:00"] {
            assert!(lifetime(text).is_err(), "{text}");
        }
        assert_eq!(delay("0.75"), Ok(Duration::from_millis(750)));
        assert!(delay("750").unwrap_err().contains("\"750ms\""));
    }

    #[test]
    fn optional_lifetimes_can_be_turned_off() {
        for text in ["off", "false", "0", "0s"] {
            assert_eq!(lifetime_or_off(text), Ok(None), "{text}");
        }
        assert_eq!(lifetime_or_off("1"), Ok(Some(Duration::from_secs(1))));
    }
}

//! The decoder on binlogs that `tests/binlogs/record.py` took from real servers.

use itertools::Itertools;

use super::*;
use crate::origin::mysql::binlog::table::{KeyColumn, KeyType};
use crate::origin::mysql::binlog::target::Target;
use crate::origin::mysql::cell;
use crate::origin::mysql::sql::TableName;

const MYSQL: &[u8] = include_bytes!("../../../../../tests/binlogs/mysql.bin");
const MARIADB: &[u8] = include_bytes!("../../../../../tests/binlogs/mariadb.bin");
const MAGIC: usize = 4;
const NO_LIMIT: usize = usize::MAX;

/// What each recorded transaction yields.
const YIELDS: [&str; 12] = [
    "user:-5 user:2",
    "user:2 user:3",
    "",
    "user:3",
    "user:3",
    "user:-5",
    "",
    "purge",
    "purge",
    "purge",
    "",
    "user:7",
];

fn events(mut file: &[u8]) -> Vec<Vec<u8>> {
    file = &file[MAGIC..];
    let next = || Some(file.split_off(..Event::new(file)?.size())?.to_vec());
    std::iter::from_fn(next).collect()
}

fn users() -> Plan {
    let id = KeyColumn { position: 1, key_type: KeyType::Integer { bytes: 3, kind: cell::Kind::Signed } };
    let drops = Drops::Tied { columns: vec![id], target: Target::Key("user:{id:int}".parse().unwrap()) };
    let name = TableName { database: "app".into(), table: "users".into() };
    let table = Table { name, drops, unread: Vec::new(), column_types: None, parents: Vec::new() };
    Plan { tables: vec![table], ..Plan::default() }
}

fn decoder(file_stamp: Option<(u32, u32)>, event_limit: usize) -> Decoder {
    let place = Place { file: "binlog".into(), offset: MAGIC as u64 };
    Decoder::new(vec![users()], Bookmark { place, file_stamp }, event_limit)
}

/// The keys or the purge that each transaction yields, with events cut short as the link cuts them.
fn transcript(events: &[Vec<u8>], limit: usize) -> Result<Vec<String>, Interruption> {
    let (mut decoder, mut lines) = (decoder(None, limit), Vec::new());
    for event in events {
        let before = decoder.bookmark.place.offset;
        let kind = decoder.read(&event[..event.len().min(limit)])?;
        if kind != Kind::Marker && decoder.bookmark.place.offset != before {
            let Batch { changes, commits, redefined, .. } = std::mem::take(&mut decoder.batch);
            assert_eq!(commits.len(), usize::from(!changes.is_empty()), "a change waits for its commit");
            assert!(decoder.maps.is_empty(), "no table map outlives its transaction");
            let mut keys = changes.keys.iter().map(|(_, key)| key.escape_ascii());
            lines.push(if changes.purges.is_empty() { keys.join(" ") } else { "purge".into() });
            redefined.into_iter().for_each(|route| decoder.plans[route] = users());
        }
    }
    Ok(lines)
}

#[test]
fn each_transaction_yields_its_keys_or_a_purge_or_nothing() {
    for file in [MYSQL, MARIADB] {
        assert_eq!(transcript(&events(file), NO_LIMIT).unwrap(), YIELDS);
    }
}

#[test]
fn a_row_that_is_too_large_purges_only_if_its_table_is_watched() {
    let mut expected = YIELDS;
    (expected[3], expected[4]) = ("purge", "purge");
    assert_eq!(transcript(&events(MYSQL), 2000).unwrap(), expected);
}

#[test]
fn a_file_with_the_same_name_and_another_stamp_is_a_gap() {
    for file in [MYSQL, MARIADB] {
        let (description, mut first) = (&events(file)[0], decoder(None, NO_LIMIT));
        first.read(description).unwrap();
        let (server, second) = first.bookmark.file_stamp.unwrap();
        assert!(decoder(Some((server, second)), NO_LIMIT).read(description).is_ok());
        let other = decoder(Some((server, second + 1)), NO_LIMIT).read(description);
        assert!(matches!(other, Err(Interruption::Gap(_))));
    }
}

#[test]
fn rows_without_their_table_map_purge() {
    let mut events = events(MYSQL);
    events.retain(|event| Event::new(event).unwrap().kind() != Kind::TableMap);
    assert_eq!(transcript(&events, NO_LIMIT).unwrap()[..6], ["purge"; 6]);
}

#[test]
fn an_event_of_an_unknown_type_purges() {
    let mut events = events(MARIADB);
    let annotation = events.iter_mut().find(|event| Event::new(event).unwrap().kind() == Kind::Annotation);
    annotation.unwrap()[4] = 250;
    assert_eq!(transcript(&events, NO_LIMIT).unwrap()[..2], ["purge", YIELDS[1]]);
}

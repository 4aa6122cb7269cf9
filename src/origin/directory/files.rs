//! Files under a folder. Every path is resolved beneath it by `cap-std`, so that neither a key nor
//! a symbolic link leads out.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cap_std::fs::{Dir, File, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use nix::libc::{ELOOP, ENXIO, O_NOCTTY, O_NONBLOCK};

use crate::clock::unix_time;
use crate::origin::{
    Answer, Backend, Cursor, Error, Finding, Footprint, Found, Listed, ObjectNames, Request, Room, Scan,
};

/// The bytes that one load reads at a time.
const CHUNK: usize = 64 << 10;
/// Keys in a page of a listing. Each page reads its folders anew, so pages are large.
const PAGE_KEYS: usize = 10_000;
/// No key names a path this long, which bounds the depth of a listing.
const LONGEST_PATH: usize = 1024;
/// The coarsest file timestamps. A younger file could change again under the same ones.
const TIMESTAMP_GRAIN: Duration = Duration::from_secs(2);

/// One route's files.
pub struct DirectoryBackend(Arc<Folder>);

struct Folder {
    path: PathBuf,
    names: ObjectNames,
}

impl DirectoryBackend {
    pub fn new(path: PathBuf, names: ObjectNames) -> DirectoryBackend {
        DirectoryBackend(Arc::new(Folder { path, names }))
    }
}

/// A regular file, and the chunk last read from it.
struct Reading {
    name: String,
    file: File,
    opened: Metadata,
    left: u64,
    chunk: Vec<u8>,
}

impl Reading {
    fn advance(mut self) -> Result<Reading, Error> {
        self.chunk.resize(self.left.min(CHUNK as u64) as usize, 0);
        self.left -= self.chunk.len() as u64;
        let read = self.file.read_exact(&mut self.chunk);
        let now = self.file.metadata().map_err(|error| failure(&self.name, &error))?;
        if written(&now) != written(&self.opened) {
            let name = &self.name;
            return Err(Error::key(format!("{name:?} changed while it was read; replace files by renaming")));
        }
        read.map_err(|error| failure(&self.name, &error))?;
        Ok(self)
    }

    fn etag(&self) -> Option<String> {
        let file = &self.opened;
        let settled = file.mtime() < unix_time().saturating_sub(TIMESTAMP_GRAIN).as_secs() as i64;
        settled.then(|| format!("{:x?}", (file.ino(), file.ctime(), file.ctime_nsec(), written(file))))
    }
}

/// What a write in place changes. Unlike `ctime`, it stays the same when another file takes the name.
fn written(file: &Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

impl Folder {
    /// Opened for each use, so that the folder may appear late or be swapped for another.
    fn root(&self) -> Result<Dir, Error> {
        Dir::open_ambient_dir(&self.path, cap_std::ambient_authority()).map_err(|error| {
            Error::mistake(format!("cannot open the folder {:?}: {error}; correct path", self.path))
        })
    }

    fn open(&self, name: String) -> Result<Option<Reading>, Error> {
        // Without these flags, opening a named pipe would wait for a writer for ever.
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(O_NONBLOCK | O_NOCTTY);
        match self.root()?.open_with(&name, &options).and_then(|file| Ok((file.metadata()?, file))) {
            Ok((opened, file)) if opened.is_file() => {
                Reading { name, file, left: opened.len(), opened, chunk: Vec::new() }.advance().map(Some)
            }
            Err(error) if !names_nothing(&error) => Err(failure(&name, &error)),
            _ => Ok(None),
        }
    }

    /// The first keys after the file `after`, by file name.
    fn list(&self, prefix: &str, after: &str) -> Result<BTreeMap<String, Vec<u8>>, Error> {
        let root = self.root()?;
        let mut listing = Listing { root: &root, names: &self.names, prefix, after, page: BTreeMap::new() };
        listing.walk(&prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)])?;
        Ok(listing.page)
    }

    /// The name, key and size of each of the first files after `after`.
    fn list_sizes(&self, after: &str) -> Result<Vec<(String, Vec<u8>, u64)>, Error> {
        let root = self.root()?;
        let sized = |(name, key): (String, Vec<u8>)| {
            let size = root.metadata(&name).map_or(0, |file| file.len());
            (name, key, size)
        };
        Ok(self.list(self.names.prefix(), after)?.into_iter().map(sized).collect())
    }
}

struct Listing<'a> {
    root: &'a Dir,
    names: &'a ObjectNames,
    prefix: &'a str,
    after: &'a str,
    page: BTreeMap<String, Vec<u8>>,
}

impl Listing<'_> {
    /// `folder` is empty or ends in `/`. Links to folders are not followed: they can form cycles.
    fn walk(&mut self, folder: &str) -> Result<(), Error> {
        let entries = match self.root.read_dir(format!("./{folder}")) {
            Err(error) if names_nothing(&error) => return Ok(()),
            // Such as lost+found. Only the route's own folder has to be readable.
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied
                    && folder.len() > self.names.prefix().len() =>
            {
                return Ok(());
            }
            entries => entries.map_err(|error| failure(folder, &error))?,
        };
        for entry in entries {
            let entry = entry.map_err(|error| failure(folder, &error))?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let name = [folder, &name].concat();
            let last = self.page.keys().next_back().filter(|_| self.page.len() == PAGE_KEYS);
            if !name.starts_with(self.prefix) || name.len() > LONGEST_PATH || last.is_some_and(|l| name > *l)
            {
                continue;
            }
            // A link, or a file system that does not say, takes a second look.
            let listed = entry.file_type().ok().filter(|kind| kind.is_file() || kind.is_dir());
            if listed.or_else(|| Some(entry.metadata().ok()?.file_type())).is_some_and(|kind| kind.is_dir()) {
                let inner = name + "/";
                if *inner > *self.after || self.after.starts_with(&inner) {
                    self.walk(&inner)?;
                }
            } else if *name > *self.after
                && (listed.is_some() || self.root.is_file(&name))
                && let Some(key) = self.names.key(&name)
            {
                self.page.insert(name, key);
                if self.page.len() > PAGE_KEYS {
                    self.page.pop_last();
                }
            }
        }
        Ok(())
    }
}

fn names_nothing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename)
        || matches!(error.raw_os_error(), Some(ELOOP | ENXIO))
}

fn failure(name: &str, error: &io::Error) -> Error {
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::PermissionDenied, None) => {
            Error::key(format!("{name:?} is a link that is absolute or leads out of the folder"))
        }
        (ErrorKind::PermissionDenied, _) => Error::key(format!("cannot read {name:?}: {error}")),
        _ => Error::outage(format!("cannot read {name:?}: {error}")),
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::outage(error.to_string()))?
}

#[async_trait]
impl Backend for DirectoryBackend {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let folder = self.0.clone();
        let Some(name) = folder.names.object(&request.captures) else {
            return Ok(Answer::Unnameable);
        };
        let Some(mut reading) = blocking(move || folder.open(name)).await? else {
            return Ok(Answer::Absent);
        };
        let etag = reading.etag();
        if etag.is_some() && etag == request.etag {
            return Ok(Answer::Unchanged);
        }
        let mut body = room.body(Some(reading.opened.len())).await?;
        body.push(&reading.chunk)?;
        while reading.left > 0 {
            reading = blocking(|| reading.advance()).await?;
            body.push(&reading.chunk)?;
        }
        Ok(Answer::Found { value: body.finish(), etag })
    }

    async fn scan(&self, scan: &Scan, _: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let folder = self.0.clone();
        let Some(prefix) = folder.names.listing_prefix(&scan.key_prefix) else {
            return Ok(None);
        };
        let after = scan.after.as_ref().map(Cursor::to_text).unwrap_or_default();
        let page = blocking(move || folder.list(&prefix, &after)).await?;
        page.values().for_each(|key| found(key, Listed::Key));
        Ok(page.into_keys().nth(PAGE_KEYS - 1).map(Cursor::from_text))
    }

    async fn measure(&self, footprint: &mut Footprint) -> Result<(), Error> {
        let mut next = Some(String::new());
        while let Some(after) = next.filter(|_| !footprint.exceeds_memory()) {
            let folder = self.0.clone();
            let page = blocking(move || folder.list_sizes(&after)).await?;
            page.iter().for_each(|(_, key, size)| footprint.add_object(key, *size));
            next = page.into_iter().nth(PAGE_KEYS - 1).map(|(name, ..)| name);
        }
        Ok(())
    }

    fn describe(&self, request: &Request) -> String {
        let path = self.0.names.object(&request.captures).map(|name| self.0.path.join(name));
        path.map_or(ObjectNames::NO_OBJECT.into(), |path| path.to_string_lossy().escape_debug().collect())
    }

    async fn probe(&self) -> Result<(), Error> {
        let folder = self.0.clone();
        blocking(move || folder.root().map(drop)).await
    }

    async fn check(&self) -> Vec<Finding> {
        let folder = self.0.clone();
        match blocking(move || folder.list(folder.names.prefix(), "")).await {
            Err(error) => vec![Finding::Error(error.message)],
            Ok(page) if page.is_empty() => {
                let under = self.0.path.join(self.0.names.prefix());
                vec![Finding::Warning(format!("no file under {under:?} matches this route yet"))]
            }
            Ok(_) => Vec::new(),
        }
    }
}

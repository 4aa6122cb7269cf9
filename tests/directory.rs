//! The directory backend against a real file system.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, SystemTime};

use larder::memory::Memory;
use larder::origin::directory::DirectoryBackend;
use larder::origin::{Answer, Backend, Error, Fault, Finding, Listed, ObjectNames, Request, Room, Scan};
use larder::template::Template;
use tempfile::TempDir;

const MAX_SIZE: usize = 1 << 20;

/// A route on `public`, a folder that has a secret beside it.
struct Site {
    outer: TempDir,
    key: Template,
    backend: DirectoryBackend,
    room: Room,
}

impl Site {
    fn new(key: &str, object: &str) -> Site {
        let outer = TempDir::new().unwrap();
        fs::create_dir(outer.path().join("public")).unwrap();
        fs::write(outer.path().join("secret"), "secret").unwrap();
        let key: Template = key.parse().unwrap();
        let names = ObjectNames::new(&key, Some(&object.parse().unwrap())).unwrap();
        let backend = DirectoryBackend::new(outer.path().join("public"), names);
        Site { outer, key, backend, room: Room::new(Memory::new(64 << 20), MAX_SIZE, || ()) }
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.outer.path().join("public").join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    async fn load(&self, key: &str, etag: Option<String>) -> Result<Answer, Error> {
        let captures = self.key.captures(key.as_bytes()).unwrap();
        self.backend.load(&Request { key: key.as_bytes().into(), captures, etag }, &self.room).await
    }

    async fn read(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        match self.load(key, None).await.map_err(|error| error.fault)? {
            Answer::Found { value, .. } => Ok(Some(value.as_ref().to_vec())),
            _ => Ok(None),
        }
    }

    /// The keys under a prefix, and the pages that they came in.
    async fn list(&self, prefix: &str) -> (Vec<String>, usize) {
        let mut scan = Scan { key_prefix: prefix.into(), ..Scan::default() };
        let (mut keys, mut pages) = (Vec::new(), 0);
        while pages == 0 || scan.after.is_some() {
            let mut found = |key: &[u8], _: Listed<'_>| keys.push(String::from_utf8(key.into()).unwrap());
            scan.after = self.backend.scan(&scan, &self.room, &mut found).await.unwrap();
            pages += 1;
        }
        (keys, pages)
    }
}

fn backdate(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
}

#[tokio::test]
async fn files_of_any_size_up_to_the_limit_come_back_whole() {
    let site = Site::new("f:{n:int}", "files/{n}.bin");
    let mut rng = fastrand::Rng::with_seed(1);
    for len in [0, 1, 8192, 65_536, 65_537, MAX_SIZE] {
        let bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
        site.write(&format!("files/{len}.bin"), &bytes);
        assert!(site.read(&format!("f:{len}")).await == Ok(Some(bytes)), "{len}");
    }
    site.write("files/7.bin", vec![0; MAX_SIZE + 1]);
    assert_eq!(site.read("f:7").await, Err(Fault::Key));
}

#[tokio::test]
async fn nothing_leads_out_of_the_folder() {
    let site = Site::new("{path}", "{path}");
    let secret = site.outer.path().join("secret");
    site.write("a/file", "inside");
    symlink("../secret", site.path("relative")).unwrap();
    symlink(&secret, site.path("absolute")).unwrap();
    symlink("..", site.path("up")).unwrap();
    symlink("a/file", site.path("inner")).unwrap();

    for key in ["../secret", "a/../../secret", "a/../a/file", "./a/file", "a//file", secret.to_str().unwrap()]
    {
        assert_eq!(site.read(key).await, Ok(None), "{key}");
    }
    for key in ["relative", "absolute", "up/secret", "up/public/a/file"] {
        assert_eq!(site.read(key).await, Err(Fault::Key), "{key}");
    }
    assert_eq!(site.read("inner").await, Ok(Some(b"inside".into())));
    assert_eq!(site.list("").await.0, ["a/file", "inner"]);
    assert!(site.list("../").await.0.is_empty());
    assert!(site.list("up/").await.0.is_empty());
}

#[tokio::test]
async fn only_a_regular_file_is_a_value() {
    let site = Site::new("{path}", "{path}");
    site.write("a/file", "x");
    nix::unistd::mkfifo(&site.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(site.path("socket")).unwrap();
    symlink("loop", site.path("loop")).unwrap();
    symlink(".", site.path("a/cycle")).unwrap();
    for key in ["a", "a/file/below", "missing", "pipe", "socket", "loop", "a\0b"] {
        assert_eq!(site.read(key).await, Ok(None), "{key}");
    }
    assert_eq!(site.list("").await.0, ["a/file"]);
}

#[tokio::test]
async fn a_file_is_unchanged_only_until_it_is_written() {
    let site = Site::new("{path}", "{path}");
    let etag = async || match site.load("a", None).await {
        Ok(Answer::Found { etag, .. }) => etag,
        other => panic!("{other:?}"),
    };
    site.write("a", "one");
    backdate(&site.path("a"));
    let first = etag().await;
    assert!(matches!(site.load("a", first.clone()).await, Ok(Answer::Unchanged)));
    site.write("a", "two");
    assert!(matches!(site.load("a", first).await, Ok(Answer::Found { .. })));
}

#[tokio::test]
async fn a_listing_names_every_file_once_across_pages() {
    let site = Site::new("k:{name}", "data/{name}.txt");
    site.write("data/other.bin", "");
    let mut expected = Vec::new();
    for folder in ["", "a/", "a-b/", "a/b/"] {
        fs::create_dir_all(site.path(&format!("data/{folder}"))).unwrap();
        for n in 0..2600 {
            fs::hard_link(site.path("data/other.bin"), site.path(&format!("data/{folder}{n}.txt"))).unwrap();
            expected.push(format!("k:{folder}{n}"));
        }
    }
    let (mut keys, pages) = site.list("").await;
    keys.sort();
    expected.sort();
    assert!(keys == expected);
    assert_eq!(pages, 2);
    assert_eq!(site.list("k:a/b/259").await.0.len(), 11);
}

#[tokio::test]
async fn a_missing_folder_is_a_mistake_until_it_appears() {
    let site = Site::new("{path}", "{path}");
    assert!(matches!(site.backend.check().await[..], [Finding::Warning(_)]));
    fs::remove_dir(site.path("")).unwrap();
    assert_eq!(site.read("a").await, Err(Fault::Mistake));
    assert!(matches!(&site.backend.check().await[..], [Finding::Error(text)] if text.contains("public")));
    site.write("a", "here");
    assert_eq!(site.read("a").await, Ok(Some(b"here".into())));
    assert!(site.backend.check().await.is_empty());
}

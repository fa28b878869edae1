//! Sources that grow, and the listings by which ranks and saved states agree on a version.
//!
//! A listing is a JSON file that is named by its hash and never changes. In a shared location, a
//! small file for each number says which listing has it. Whoever creates that file first decides.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Growth, Progress, Result, Source};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sharded::Sharded;
use crate::{Address, Stores};

const FORMAT_VERSION: u64 = 1;
/// How often, and how far apart, a choice is tried while another rank's is being written.
const CHOICE_TRIES: usize = 600;
const CHOICE_PAUSE: Duration = Duration::from_millis(100);

/// Whether a dataset takes in what arrives, and where ranks agree on that.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Watch {
    /// It stays as it was opened.
    #[default]
    No,
    /// For one rank. Its listings are kept in the user's cache folder.
    Alone,
    /// A folder or a URL, where the first rank to need a listing publishes it.
    Shared(PathBuf),
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Watch::No => f.write_str("No"),
            Watch::Alone => f.write_str("Alone"),
            Watch::Shared(place) => {
                write!(f, "Shared({})", feedline_core::redact_url(&place.to_string_lossy()))
            }
        }
    }
}

/// The versions of one source.
pub trait Versions: Send + Sync + 'static {
    type Listing: Serialize + DeserializeOwned + Send + Sync;

    /// What there is now, with `known` first. `None` if it is followed, and nothing is new.
    fn look(
        &self,
        known: Option<&Self::Listing>,
        progress: &Progress,
    ) -> Result<Option<(Self::Listing, Sharded)>>;

    fn open(&self, listing: &Self::Listing, progress: &Progress) -> Result<Sharded>;
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    feedline_listing: u64,
    #[serde(flatten)]
    listing: T,
}

/// What all versions share.
struct Ledger<V> {
    versions: V,
    folder: Address,
    /// Tells apart the sources that share a location.
    source: String,
    is_shared: bool,
    is_followed: bool,
}

struct Version<V: Versions> {
    ledger: Arc<Ledger<V>>,
    listing: V::Listing,
    name: String,
}

/// The first version. `identity` must be the same on every rank.
pub fn grow<V: Versions>(
    versions: V,
    identity: &str,
    watch: &Watch,
    is_followed: bool,
    stores: &Stores,
    progress: &Progress,
) -> Result<Arc<dyn Source>> {
    let unusable = |error| {
        Error::Source(format!(
            "listings cannot be kept in the cache folder ({error}); pass watch= a folder for them"
        ))
    };
    let folder = match watch {
        Watch::Shared(place) => stores.address(place)?,
        _ => stores.address(&feedline_core::cache_folder("listings").map_err(unusable)?)?,
    };
    let source = format!(
        "{:08x}-{}",
        hash_bytes(identity.as_bytes()) as u32,
        if is_followed { "growth" } else { "epoch" }
    );
    let ledger = Arc::new(Ledger {
        versions,
        folder,
        source,
        is_shared: matches!(watch, Watch::Shared(_)),
        is_followed,
    });
    let (listing, source) = ledger.versions.look(None, progress)?.expect("all is new at first");
    let name = ledger.publish(&listing)?;
    ledger.version(listing, name, source)
}

impl<V: Versions> Ledger<V> {
    fn listing_at(&self, name: &str) -> Address {
        self.folder.join(Path::new(&format!("{}.listing", name.replace('/', ""))))
    }

    fn publish(&self, listing: &V::Listing) -> Result<String> {
        let text = serde_json::to_vec(&Stored { feedline_listing: FORMAT_VERSION, listing })
            .expect("a listing is plain data");
        let name = format!("{:016x}", hash_bytes(&text));
        self.listing_at(&name).create(&text).map(|()| name)
    }

    fn read(&self, address: &Address) -> Result<Option<bytes::Bytes>> {
        let unreadable = |fault: feedline_core::Fault| {
            Error::Source(format!("{}: {}", address.place(), fault.reason()))
        };
        address
            .object(String::new())?
            .map(|object| object.read(0..object.size).map_err(unreadable))
            .transpose()
    }

    fn chosen(&self, pointer: &Address) -> Result<Option<String>> {
        Ok(self.read(pointer)?.map(|text| String::from_utf8_lossy(&text).trim().to_owned()))
    }

    /// The name that `pointer` has, which is `proposed` unless another rank was first.
    fn choose(&self, pointer: &Address, proposed: &str, progress: &Progress) -> Result<String> {
        // A store may refuse a write while the one that beats it cannot be read yet.
        for _ in 0..CHOICE_TRIES {
            pointer.create(proposed.as_bytes())?;
            if let Some(name) = self.chosen(pointer)? {
                return Ok(name);
            }
            progress.check()?;
            std::thread::sleep(CHOICE_PAUSE);
        }
        Err(Error::Source(format!("{} can neither be written nor be read", pointer.place())))
    }

    fn version(
        self: &Arc<Self>,
        listing: V::Listing,
        name: String,
        mut source: Sharded,
    ) -> Result<Arc<dyn Source>> {
        source.growth = Some(Box::new(Version { ledger: self.clone(), listing, name }));
        Ok(Arc::new(source))
    }
}

impl<V: Versions> Growth for Version<V> {
    fn is_followed(&self) -> bool {
        self.ledger.is_followed
    }

    fn is_shared(&self) -> bool {
        self.ledger.is_shared
    }

    fn listing(&self) -> &str {
        &self.name
    }

    fn next(&self, number: u64, progress: &Progress) -> Result<Option<Arc<dyn Source>>> {
        let ledger = &self.ledger;
        let pointer = ledger
            .is_shared
            .then(|| ledger.folder.join(format!("{}-{number}.choice", ledger.source)));
        let mut name =
            pointer.as_ref().map(|pointer| ledger.chosen(pointer)).transpose()?.flatten();
        let mut own = None;
        if name.is_none() {
            if let Some((listing, source)) = ledger.versions.look(Some(&self.listing), progress)? {
                own = Some((ledger.publish(&listing)?, listing, source));
            } else if number > 0 {
                return Ok(None);
            }
            let proposed = own.as_ref().map_or(&self.name, |own| &own.0);
            name = Some(pointer.map_or(Ok(proposed.clone()), |pointer| {
                ledger.choose(&pointer, proposed, progress)
            })?);
        }
        match (name, own) {
            (Some(name), Some((own, listing, source))) if name == own => {
                ledger.version(listing, name, source).map(Some)
            }
            (Some(name), _) if name != self.name || !ledger.is_followed => {
                self.named(&name, progress).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn named(&self, name: &str, progress: &Progress) -> Result<Arc<dyn Source>> {
        let ledger = &self.ledger;
        let address = self.ledger.listing_at(name);
        let refuse =
            |problem: &str| Error::State(format!("the listing {} {problem}", address.place()));
        let text = ledger.read(&address)?.ok_or_else(|| {
            refuse("does not exist; to resume, pass the same watch= as before, which on another machine must be a shared location")
        })?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|_| refuse("is damaged"))?;
        if json["feedline_listing"].as_u64() > Some(FORMAT_VERSION) {
            return Err(refuse("was written by a newer Feedline; upgrade to use it"));
        }
        let stored = serde_json::from_value::<Stored<V::Listing>>(json)
            .ok()
            .filter(|_| format!("{:016x}", hash_bytes(&text)) == name);
        let listing =
            stored.ok_or_else(|| refuse("is damaged, or is of another kind of source"))?.listing;
        let source = ledger.versions.open(&listing, progress)?;
        ledger.version(listing, name.into(), source)
    }
}

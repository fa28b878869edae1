//! Sources that grow, and the listings by which ranks and saved states agree on a version.
//!
//! A listing is an immutable JSON file, named by its hash. In a shared location, a small pointer
//! file for each version number names its listing. The first rank to create that file decides.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Growth, Progress, Result, Source, cache_folder, redact_url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sharded::Sharded;
use crate::{Address, Stores};

const FORMAT_VERSION: u64 = 1;
/// How often, and how far apart, a pointer is retried while another rank is writing it.
const MAX_POINTER_ATTEMPTS: usize = 600;
const POINTER_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Whether a dataset picks up new files, and where ranks agree on which.
#[derive(Clone, derive_more::Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Watch {
    /// It stays as it was opened.
    #[default]
    No,
    /// For one rank. Its listings are kept in the user's cache folder.
    Alone,
    /// A folder or a URL, where the first rank to need a listing publishes it.
    #[debug("Shared({})", redact_url(&_0.to_string_lossy()))]
    Shared(PathBuf),
}

/// The versions of one source.
pub trait Versions: Send + Sync + 'static {
    type Listing: Serialize + DeserializeOwned + Send + Sync;

    /// Lists the current contents, with `known` first. `None` if it is followed, and nothing is
    /// new.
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

/// The state that all versions share.
struct History<V> {
    versions: V,
    folder: Address,
    /// Tells apart the sources that share a location.
    source: String,
    is_shared: bool,
    is_followed: bool,
}

struct Version<V: Versions> {
    history: Arc<History<V>>,
    listing: V::Listing,
    name: String,
}

/// Opens the first version. `identity` must be the same on every rank.
pub fn grow<V: Versions>(
    versions: V,
    identity: &str,
    watch: &Watch,
    is_followed: bool,
    stores: &Stores,
    progress: &Progress,
) -> Result<Arc<dyn Source>> {
    let advice = "pass watch= a folder for them";
    let unusable = |error| {
        Error::Source(format!("listings cannot be kept in the cache folder ({error}); {advice}"))
    };
    let folder = match watch {
        Watch::Shared(location) => stores.address(location)?,
        _ => stores.address(&cache_folder("listings").map_err(unusable)?)?,
    };
    let mode = if is_followed { "growth" } else { "epoch" };
    let source = format!("{:08x}-{mode}", hash_bytes(identity.as_bytes()) as u32);
    let is_shared = matches!(watch, Watch::Shared(_));
    let history = Arc::new(History { versions, folder, source, is_shared, is_followed });
    let (listing, source) = history.versions.look(None, progress)?.expect("all is new at first");
    let name = history.publish(&listing)?;
    history.version(listing, name, source)
}

impl<V: Versions> History<V> {
    fn listing_at(&self, name: &str) -> Address {
        self.folder.join(format!("{}.listing", name.replace('/', "")))
    }

    fn publish(&self, listing: &V::Listing) -> Result<String> {
        let text = serde_json::to_vec(&Stored { feedline_listing: FORMAT_VERSION, listing })
            .expect("a listing is plain data");
        let name = format!("{:016x}", hash_bytes(&text));
        self.listing_at(&name).create(&text).map(|()| name)
    }

    fn read_pointer(&self, pointer: &Address) -> Result<Option<String>> {
        Ok(pointer.read_if_exists()?.map(|text| String::from_utf8_lossy(&text).trim().to_owned()))
    }

    /// Sets `pointer` to `proposed` unless another rank was first, and returns its value.
    fn propose(&self, pointer: &Address, proposed: &str, progress: &Progress) -> Result<String> {
        // A store may refuse a write while the competing one is not readable yet.
        for _ in 0..MAX_POINTER_ATTEMPTS {
            pointer.create(proposed.as_bytes())?;
            if let Some(name) = self.read_pointer(pointer)? {
                return Ok(name);
            }
            progress.check()?;
            std::thread::sleep(POINTER_RETRY_DELAY);
        }
        Err(Error::Source(format!("{} can neither be written nor be read", pointer.place())))
    }

    fn version(
        self: &Arc<Self>,
        listing: V::Listing,
        name: String,
        mut source: Sharded,
    ) -> Result<Arc<dyn Source>> {
        source.growth = Some(Box::new(Version { history: self.clone(), listing, name }));
        Ok(Arc::new(source))
    }
}

impl<V: Versions> Growth for Version<V> {
    fn is_followed(&self) -> bool {
        self.history.is_followed
    }

    fn is_shared(&self) -> bool {
        self.history.is_shared
    }

    fn listing(&self) -> &str {
        &self.name
    }

    fn next(&self, number: u64, progress: &Progress) -> Result<Option<Arc<dyn Source>>> {
        let history = &self.history;
        let pointer = history.folder.join(format!("{}-{number}.choice", history.source));
        let switch_to = |name: &str| match name != self.name || !history.is_followed {
            true => self.named(name, progress).map(Some),
            false => Ok(None),
        };
        let agree = |proposed: &str| match history.is_shared {
            true => history.propose(&pointer, proposed, progress),
            false => Ok(proposed.to_owned()),
        };
        if history.is_shared
            && let Some(name) = history.read_pointer(&pointer)?
        {
            return switch_to(&name);
        }
        let Some((listing, source)) = history.versions.look(Some(&self.listing), progress)? else {
            return if number > 0 { Ok(None) } else { switch_to(&agree(&self.name)?) };
        };
        let proposed = history.publish(&listing)?;
        let name = agree(&proposed)?;
        if name == proposed {
            history.version(listing, name, source).map(Some)
        } else {
            switch_to(&name)
        }
    }

    fn named(&self, name: &str, progress: &Progress) -> Result<Arc<dyn Source>> {
        let address = self.history.listing_at(name);
        let refuse =
            |problem: &str| Error::State(format!("the listing {} {problem}", address.place()));
        let text = address.read_if_exists()?.ok_or_else(|| {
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
        let source = self.history.versions.open(&listing, progress)?;
        self.history.version(listing, name.into(), source)
    }
}

//! A struct of atomic integers that several processes map.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

use super::file::{Region, Role, random_id};
use crate::locks::Locks;

/// A type that can live in shared memory. Declare one with [`atomic_struct!`](crate::atomic_struct).
///
/// # Safety
///
/// It must consist only of atomic integers, so that any bytes are valid and may change at any time.
pub unsafe trait Atomics: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU8 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: an array holds nothing but its elements.
unsafe impl<T: Atomics, const N: usize> Atomics for [T; N] {}

/// Declares a struct that implements [`Atomics`]. All of its fields must implement it too:
///
/// ```compile_fail,E0277
/// feedline_sys::atomic_struct! { struct Plain { count: u64, } }
/// ```
#[macro_export]
macro_rules! atomic_struct {
    ($(#[$attr:meta])* $vis:vis struct $name:ident {
        $($(#[doc = $doc:literal])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$attr])*
        #[repr(C)]
        $vis struct $name { $($(#[doc = $doc])* $field_vis $field: $type,)* }

        // SAFETY: the bounds require that of every field.
        unsafe impl $crate::shared_region::Atomics for $name
        where $($type: $crate::shared_region::Atomics,)* {}
    };
}

/// A `T` in shared memory, which starts out as all zeros.
pub struct SharedAtomics<T> {
    map: MmapRaw,
    token: u64,
    locks: Arc<Locks>,
    contents: PhantomData<T>,
}

impl<T: Atomics> SharedAtomics<T> {
    /// Creates one. If no file can be created or mapped for it, it is private to this process.
    pub fn create() -> io::Result<Self> {
        let region = Region::create(Role::Counters, size_of::<T>() as u64).ok();
        Self::map(region.as_ref().map_or_else(random_id, Region::token), region)
    }

    /// Maps the one with `token`. Returns `None` unless this process or `process` still has it.
    pub fn open(process: u32, token: u64) -> Option<io::Result<Self>> {
        let region = Region::find_counters(process, token, size_of::<T>() as u64)?;
        Some(Self::map(token, Some(region)))
    }

    fn map(token: u64, region: Option<Region>) -> io::Result<Self> {
        let len = size_of::<T>();
        let shared = region.and_then(|region| {
            let map = MmapOptions::new().offset(region.offset).len(len).map_raw(&*region.file);
            Some((map.ok()?, Some(region.file)))
        });
        let (map, file) = match shared {
            Some(shared) => shared,
            None => (MmapOptions::new().len(len).map_anon()?.into(), None),
        };
        assert!(map.as_ptr().cast::<T>().is_aligned());
        Ok(Self { map, token, locks: Locks::new(file), contents: PhantomData })
    }

    /// The random number by which other processes open it.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Named locks among the processes that share it.
    pub fn locks(&self) -> &Arc<Locks> {
        &self.locks
    }
}

impl<T: Atomics> std::ops::Deref for SharedAtomics<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the map is aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

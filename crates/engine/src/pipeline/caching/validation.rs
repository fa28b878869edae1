//! Recomputing the results of user code, to see whether they are random or have changed.

use std::sync::Arc;

use feedline_cache::{Claim, Hit, Objects, Packed};
use feedline_core::seed::combine;
use feedline_core::{Buffer, Callable, Context, Fault, Object, Value};

use super::{Setback, Stop};
use crate::dataset::Located;
use crate::pipeline::{Program, Row};

/// A copy that shares nothing which a step could change.
pub fn duplicate(values: &[Value]) -> Result<Vec<Value>, Fault> {
    values.iter().map(duplicate_value).collect()
}

fn duplicate_value(value: &Value) -> Result<Value, Fault> {
    Ok(match value {
        Value::Null => Value::Null,
        Value::Array(array) => Value::Array(array.share()?),
        Value::Bytes(bytes) => Value::Bytes(Buffer::copy_of(bytes)?),
        Value::Text(text) => Value::Text(text.clone()),
        Value::List(items) => Value::List(duplicate(items)?),
        Value::Map(items) => {
            let item = |(name, item): &(String, Value)| Ok((name.clone(), duplicate_value(item)?));
            Value::Map(items.iter().map(item).collect::<Result<_, Fault>>()?)
        }
        Value::Object(object) => Value::Object(object.clone()),
        Value::Stored(stored) => Value::Array(stored.load()?),
        other => return Err(Fault::fatal(format!("{other:?} cannot be copied"))),
    })
}

impl Row {
    fn duplicate(&self) -> Result<Self, Fault> {
        Ok(Self {
            values: duplicate(&self.values)?,
            schema: self.schema.clone(),
            ..Self::default()
        })
    }
}

impl Stop {
    /// Counts a miss, and says whether its own callables are to run more than once for it.
    pub(super) fn picks_for_repeat(&self) -> bool {
        !self.before.hops.is_empty() && self.mark.collection.picks_for_repeat()
    }

    /// A copy of the input of the steps before it, which they cannot change.
    pub fn snapshot(&self, row: &Row) -> Result<Option<Snapshot>, Fault> {
        let objects = self.mark.collection.cache().options().objects.clone();
        let snapshot = Snapshot { row: row.duplicate()?, objects };
        let copy = snapshot.restore()?;
        Ok(copy.map(|row| Snapshot { row, objects: snapshot.objects }))
    }

    /// Stores the cells of `row`, unless running the steps again on `input` gives others.
    pub(super) fn store(
        &self,
        mut claim: Claim,
        row: &Row,
        input: Option<&Snapshot>,
        cx: &Context,
    ) -> Result<(), Setback> {
        let packed = match self.pack(row, cx) {
            Ok(packed) => packed,
            Err(why) => {
                claim.refuse(&why);
                return Ok(());
            }
        };
        if let Some(input) = input {
            let repeats = claim.repeats();
            let is_repeatable = claim.untimed(|| self.is_repeatable(input, &packed, repeats, cx));
            if !is_repeatable.map_err(Setback::Final)? {
                return Err(Setback::LookAgain);
            }
        }
        claim.store(&packed);
        Ok(())
    }

    /// Compares the cells of `row` with `hit`, which has `digest`. If they differ, no entry is used.
    pub(super) fn check(
        &self,
        hit: &Hit,
        digest: u128,
        row: &Row,
        cx: &Context,
    ) -> Result<(), Setback> {
        if self.gives(digest, row, cx) {
            self.mark.collection.confirm(hit);
            return Ok(());
        }
        self.mark.collection.refute(hit);
        Err(Setback::LookAgain)
    }

    fn gives(&self, digest: u128, row: &Row, cx: &Context) -> bool {
        self.pack(row, cx).is_ok_and(|packed| packed.digest() == digest)
    }

    /// Runs the steps before it again on `input`, and says whether they always give `first`.
    fn is_repeatable(
        &self,
        input: &Snapshot,
        first: &Packed<'_>,
        repeats: u64,
        cx: &Context,
    ) -> Result<bool, Fault> {
        let collection = &self.mark.collection;
        let expected = first.digest();
        for repeat in (0..repeats).take_while(|&repeat| repeat == 0 || collection.wants_repeats()) {
            let Some(mut row) = input.restore()? else { break };
            let mut again = Context::default();
            again.stage = cx.stage.clone();
            again.table_folder.clone_from(&cx.table_folder);
            // The first run had no seed. This also exposes code that derives its draws from one.
            again.sample_seed = combine(cx.sample_seed, repeat);
            match self.before.run_with(false, &mut row, &mut again, None) {
                Err(fault) if fault.is_bad_data() => break,
                result => result?,
            }
            if !self.gives(expected, &row, &again) {
                collection.mark_as_random(&format!(
                    "{} gave two different results for one sample, so nothing is cached",
                    self.callable_names()
                ));
                return Ok(false);
            }
            collection.confirm_repeat();
        }
        Ok(true)
    }

    /// The error of a cache after random code.
    pub fn randomness_fault(&self) -> Fault {
        let reason = "it gave two different results for one sample, so it is random, and a cache \
                      would repeat one draw in every epoch; apply the random part in a map after \
                      the cache, or pass allow_random=True to keep one draw of each sample for ever";
        Fault::fatal(reason).in_op(&self.callable_names())
    }

    fn callable_names(&self) -> String {
        let names: Vec<&str> = self.before.hops.iter().map(|hop| hop.callable().name()).collect();
        names.join(" or ")
    }
}

/// The input of some steps, from which they can be run again.
pub struct Snapshot {
    row: Row,
    objects: Option<Arc<dyn Objects>>,
}

impl Snapshot {
    /// `None` if it holds an object that cannot be copied.
    fn restore(&self) -> Result<Option<Row>, Fault> {
        let mut row = self.row.duplicate()?;
        // A callable may change the objects of its sample in place.
        for value in &mut row.values {
            if let Value::Object(object) = value {
                let Some(copy) = self.objects.as_ref().and_then(|own| own.copy(object)) else {
                    return Ok(None);
                };
                *object = copy;
            }
        }
        Ok(Some(row))
    }
}

/// Serialises objects for a digest. One that cannot be serialised counts as empty.
struct ObjectsOf<'a>(&'a dyn Callable);

impl std::fmt::Debug for ObjectsOf<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.name())
    }
}

impl Objects for ObjectsOf<'_> {
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String> {
        Ok(self.0.serialize(object).unwrap_or_default())
    }

    fn revive(&self, _: &[u8]) -> Option<Object> {
        None
    }
}

impl Program {
    /// A hash of the `wanted` fields of a sample that is computed now, past all caches. `None` if
    /// the branch has no user code, or the sample is bad.
    pub fn fresh_digest(
        &self,
        at: Located,
        draws: u64,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<u128>, Fault> {
        let Some(last) = self.whole.hops.last() else { return Ok(None) };
        let mut cx = Context::default();
        let mut row = Row::default();
        self.seed(at, draws, &mut cx)?;
        let read = self.read(at.row, &mut cx, &mut row);
        match read.and_then(|()| self.whole.run(&mut row, &mut cx, None)) {
            Err(fault) if fault.is_bad_data() => return Ok(None),
            result => result?,
        }
        let sample = row.take_sample();
        let fields = sample.iter().filter(|(name, _)| wanted(name));
        let packed = Packed::new(fields, Vec::new(), Some(&ObjectsOf(&**last.callable())));
        Ok(packed.ok().map(|packed| packed.digest()))
    }
}

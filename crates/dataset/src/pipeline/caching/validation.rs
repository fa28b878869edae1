//! Recomputing the results of user code, to see whether they are random or have changed.

use feedline_cache::{Claim, Hit, Objects, Packed};
use feedline_core::seed::combine;
use feedline_core::{Buffer, Callable, Context, Fault, Object, Value};

use super::{CacheLayer, Failure};
use crate::pipeline::{Located, Program, Row};

/// A copy that shares nothing which a transform could change.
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

impl CacheLayer {
    /// Counts a miss, and returns whether to run the callables more than once for it.
    pub(super) fn picks_for_repeat(&self) -> bool {
        !self.before.callables.is_empty() && self.point.collection.picks_for_repeat()
    }

    /// Copies the input of the preceding transforms, so that they can be run again. `None` if it
    /// has an object that cannot be copied.
    pub fn snapshot(&self, row: &Row) -> Result<Option<Row>, Fault> {
        let mut values = duplicate(&row.values)?;
        // A callable may change the objects of its sample in place.
        for value in &mut values {
            if let Value::Object(object) = value {
                let Some(copy) = self.objects().and_then(|own| own.copy(object)) else {
                    return Ok(None);
                };
                *object = copy;
            }
        }
        Ok(Some(Row { values, schema: row.schema.clone(), ..Row::default() }))
    }

    /// Stores the cells of `row`, unless running the transforms again on `input` gives different
    /// ones.
    pub(super) fn store(
        &self,
        mut claim: Claim,
        row: &Row,
        input: Option<&Row>,
        cx: &Context,
    ) -> Result<(), Failure> {
        let packed = match self.pack(row, cx) {
            Ok(packed) => packed,
            Err(why) => {
                claim.refuse(&why);
                return Ok(());
            }
        };
        if let Some(input) = input {
            let repeats = claim.repeats();
            if !claim.untimed(|| self.is_repeatable(input, &packed, repeats, cx))? {
                return Err(Failure::Retry);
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
    ) -> Result<(), Failure> {
        if self.gives(digest, row, cx) {
            self.point.collection.confirm(hit);
            return Ok(());
        }
        self.point.collection.refute(hit);
        Err(Failure::Retry)
    }

    fn gives(&self, digest: u128, row: &Row, cx: &Context) -> bool {
        self.pack(row, cx).is_ok_and(|packed| packed.digest() == digest)
    }

    /// Runs the preceding transforms again on `input`, and returns whether they always give
    /// `first`.
    fn is_repeatable(
        &self,
        input: &Row,
        first: &Packed<'_>,
        repeats: u64,
        cx: &Context,
    ) -> Result<bool, Fault> {
        let collection = &self.point.collection;
        let expected = first.digest();
        for repeat in (0..repeats).take_while(|&repeat| repeat == 0 || collection.wants_repeats()) {
            let Some(mut row) = self.snapshot(input)? else { break };
            let mut again = Context::default();
            again.stage = cx.stage.clone();
            again.table_folder.clone_from(&cx.table_folder);
            // The first run had no seed. This also exposes code that derives its randomness from
            // one.
            again.sample_seed = combine(cx.sample_seed, repeat);
            match self.before.run_with(false, &mut row, &mut again, None) {
                Err(fault) if fault.is_bad_data() => break,
                result => result?,
            }
            if !self.gives(expected, &row, &again) {
                collection.set_random(&format!(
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
                      would repeat one result in every epoch; apply the random part in a map after \
                      the cache, or pass allow_random=True to reuse one random result for each sample";
        Fault::fatal(reason).in_op(&self.callable_names())
    }

    fn callable_names(&self) -> String {
        let names: Vec<&str> =
            self.before.callables.iter().map(|user_code| user_code.callable().name()).collect();
        names.join(" or ")
    }
}

/// Serialises objects for a digest. One that cannot be serialised counts as empty.
#[derive(derive_more::Debug)]
#[debug("{}", _0.name())]
struct ObjectsOf<'a>(&'a dyn Callable);

impl Objects for ObjectsOf<'_> {
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String> {
        Ok(self.0.serialize(object).unwrap_or_default())
    }

    fn revive(&self, _: &[u8]) -> Option<Object> {
        None
    }
}

impl Program {
    /// A hash of the `wanted` fields of a sample that is computed now, bypassing all caches. `None`
    /// if the branch has no user code, or the sample is bad.
    pub(crate) fn fresh_digest(
        &self,
        at: Located,
        rng_root: u64,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<u128>, Fault> {
        let Some(last) = self.whole.callables.last() else { return Ok(None) };
        let mut cx = Context::default();
        let mut row = Row::default();
        self.seed(at, rng_root, &mut cx)?;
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

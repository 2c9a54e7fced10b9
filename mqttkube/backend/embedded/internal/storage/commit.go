package storage

import (
	"bytes"
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxChunkBytes is the size at which a chunk is closed. Reading one message verifies its whole chunk.
	maxChunkBytes = 32 << 10
	// nestedBucketThreshold is the size from which a chunk is stored in a nested bucket. bbolt
	// keeps up to four values of any size on a leaf page, and rewrites all when one changes.
	nestedBucketThreshold = 3 << 10
	// maxRecordBytes is larger than the largest MQTT packet.
	maxRecordBytes = 512 << 20
)

var (
	errQueueFull = reason.New(reason.QuotaExceeded, "the queue is full; try again when its consumers have caught up")
	errTooLarge  = reason.Oversize("the message is larger than the size limit of the store or of a queue")
)

// Append is a batch of messages to commit on topic.Store or topic.Queues.
type Append struct {
	Pattern topic.Pattern
	// Commit sets Sequence and Time in each accepted message, and an error for each rejected one.
	Messages []backend.Message
	Errors   backend.BatchErrors
}

// CommitResult describes a successful commit.
type CommitResult struct {
	// LastSequences has the new last sequence of each channel that received a message.
	LastSequences map[ChannelKey]uint64
	// MoreExpired means that expired messages may remain, so the caller should commit again.
	MoreExpired bool
}

// Commit applies deletes, appends and the retention limits, in that order, and syncs
// them atomically. After ErrDiskFull nothing is applied and db remains usable; a
// Commit without appends may then still succeed, because it can use the reserve.
func (db *DB) Commit(appends []*Append, deletes map[ChannelKey]RangeSet) (CommitResult, error) {
	result, err := db.tryCommit(appends, deletes)
	diskFull := errors.Is(err, ErrDiskFull)
	if len(appends) > 0 {
		db.setDiskFull(diskFull)
	} else if diskFull && db.reservePath != "" && os.Truncate(db.reservePath, 0) == nil {
		defer db.fillReserve()
		return db.tryCommit(nil, deletes)
	}
	return result, err
}

func (db *DB) setDiskFull(full bool) {
	if full && !db.diskFull {
		db.logger.Log(slog.LevelError, "the data folder's disk is full: store and queue messages are refused")
	} else if !full && db.diskFull {
		db.logger.Log(slog.LevelInfo, "the data folder's disk has room again")
		db.fillReserve()
	}
	db.diskFull = full
}

func (db *DB) tryCommit(appends []*Append, deletes map[ChannelKey]RangeSet) (CommitResult, error) {
	tx := &writeTransaction{options: &db.options, buffers: &db.buffers, now: time.Now().UnixNano(), changes: map[ChannelKey]*channelChange{}}
	defer db.buffers.recycle()
	defer db.unsynced.Store(nil)
	err := db.withWriteTx(func(base *transaction) bool {
		tx.transaction = base
		tx.apply(appends, deletes)
		db.unsynced.Store(&tx.changes)
		return tx.modified
	})
	if err != nil {
		return CommitResult{}, err
	}
	result := CommitResult{LastSequences: make(map[ChannelKey]uint64, len(tx.changes)), MoreExpired: tx.moreExpired}
	for key, ch := range tx.changes {
		if ch.LastSequence != ch.original.LastSequence {
			result.LastSequences[key] = ch.LastSequence
		}
	}
	return result, nil
}

// writeTransaction accumulates the changes of one commit.
type writeTransaction struct {
	*transaction
	options      *Options
	buffers      *bufferPool
	now          int64 // Unix nanoseconds
	storeBytes   int64 // of all store channels
	changes      map[ChannelKey]*channelChange
	indexEntries []indexEntry // not written yet
	modified     bool
	moreExpired  bool
}

type indexEntry struct{ bucket, key []byte }

// channelChange is the state of a channel that a transaction modifies.
type channelChange struct {
	ChannelMetadata
	key      ChannelKey
	original ChannelMetadata // at the start of the transaction

	openChunk chunk  // receives the appended messages
	openValue []byte // space for the header of openChunk, then its records; nil if no chunk is open
}

// apply applies deletes first, because they free capacity in a full queue.
func (tx *writeTransaction) apply(appends []*Append, deletes map[ChannelKey]RangeSet) {
	tx.chunks.FillPercent = 0.9 // keys are only appended to a channel
	originalStoreBytes := int64(tx.getMetaValue(keyStoreBytes))
	tx.storeBytes = originalStoreBytes
	for key, sequences := range deletes {
		tx.deleteMessages(tx.loadChannel(key), sequences)
	}
	for _, batch := range appends {
		tx.appendBatch(batch)
	}
	tx.writeChanges()
	tx.deleteExpired()
	tx.enforceStoreBytes()
	if tx.storeBytes != originalStoreBytes {
		tx.setError(putMetaValue(tx.bolt, keyStoreBytes, uint64(tx.storeBytes)))
	}
}

func (tx *writeTransaction) loadChannel(key ChannelKey) *channelChange {
	ch := tx.changes[key]
	if ch == nil {
		metadata := tx.getMetadata(key)
		ch = &channelChange{ChannelMetadata: metadata, key: key, original: metadata}
		ch.Deleted = slices.Clone(metadata.Deleted)
		tx.changes[key] = ch
	}
	return ch
}

func (tx *writeTransaction) appendBatch(batch *Append) {
	limit := tx.options.QueueBytes
	if batch.Pattern == topic.Store {
		limit = tx.options.StoreBytes
	}
	for start, run := range backend.ByChannel(batch.Messages) {
		if err := topic.CheckChannel(batch.Pattern, run[0].Channel); err != nil {
			for i := range run {
				batch.Errors.Set(len(batch.Messages), start+i, err)
			}
			continue
		}
		ch := tx.loadChannel(NewChannelKey(batch.Pattern, run[0].Channel))
		for i := range run {
			if err := tx.appendMessage(ch, &run[i], limit); err != nil {
				batch.Errors.Set(len(batch.Messages), start+i, err)
			} else if int64(len(ch.openValue)) >= min(maxChunkBytes, limit/16) { // a small limit needs small chunks, which are freed whole
				tx.writeOpenChunk(ch)
			}
		}
	}
}

// appendMessage adds m to the open chunk of ch, or returns why limit does not allow it.
func (tx *writeTransaction) appendMessage(ch *channelChange, m *backend.Message, limit int64) error {
	if ch.openValue == nil {
		ch.openValue = append(tx.buffers.get(), make([]byte, chunkHeaderSize)...)
		// FindSequence needs times that never decrease, even if the clock does.
		ch.openChunk = chunk{First: ch.LastSequence + 1, time: max(tx.now, ch.lastTime)}
	}
	value := appendRecord(ch.openValue, m)
	switch {
	case ch.key.chunkSize(len(value)-len(ch.openValue)) > min(limit, maxRecordBytes):
		return errTooLarge
	case !ch.key.IsStore() && ch.Bytes+ch.key.chunkSize(len(value)-chunkHeaderSize) > limit:
		return errQueueFull
	}
	ch.openValue = value
	ch.LastSequence++
	ch.lastTime = ch.openChunk.time
	m.Sequence = ch.LastSequence
	m.Time = time.Unix(0, ch.lastTime)

	expiresAt := ch.lastTime // for a store message, and a queue message that has already expired
	switch {
	case ch.key.IsStore():
	case m.Expires.IsZero() || m.Expires.Unix() >= neverExpires/int64(time.Second):
		expiresAt = neverExpires
	case m.Expires.After(m.Time):
		expiresAt = m.Expires.UnixNano()
	}
	ch.openChunk.expiresAt = max(ch.openChunk.expiresAt, expiresAt)
	return nil
}

func (tx *writeTransaction) writeOpenChunk(ch *channelChange) {
	value := ch.openValue
	ch.openValue = nil
	if len(value) <= chunkHeaderSize {
		return
	}
	tx.addBytes(ch, ch.key.chunkSize(len(value)-chunkHeaderSize))
	ch.expiresAt = cmp.Or(ch.expiresAt, ch.openChunk.expiresAt)
	ch.openChunk.Last = ch.LastSequence
	key := ch.key.encodeChunkKey(ch.LastSequence)
	value = ch.openChunk.encode(key, value)
	tx.buffers.put(value)
	if len(value) < nestedBucketThreshold {
		tx.setError(tx.chunks.Put(key, value))
		return
	}
	nested, err := tx.chunks.CreateBucket(key)
	if err == nil {
		err = nested.Put(keyNestedChunk, value)
	}
	tx.setError(err)
}

func (tx *writeTransaction) addBytes(ch *channelChange, delta int64) {
	ch.Bytes += delta
	if ch.key.IsStore() {
		tx.storeBytes += delta
	}
}

// writeChanges writes the open chunks, the metadata and the index entries in key order.
// bbolt splits a page only at commit, so inserting many unordered keys takes quadratic time.
func (tx *writeTransaction) writeChanges() {
	sorted := slices.SortedFunc(maps.Values(tx.changes), func(a, b *channelChange) int {
		return cmp.Or(cmp.Compare(a.key.kind, b.key.kind), strings.Compare(a.key.name, b.key.name))
	})
	for _, ch := range sorted {
		tx.writeOpenChunk(ch)
		tx.writeMetadata(ch, &ch.original)
	}
	tx.writeIndexEntries()
}

// writeMetadata writes the metadata of ch if it differs from stored, and deletes the
// outdated index entries. The caller adds the new ones with writeIndexEntries.
func (tx *writeTransaction) writeMetadata(ch *channelChange, stored *ChannelMetadata) {
	if ch.LastSequence == stored.LastSequence && ch.Bytes == stored.Bytes && slices.Equal(ch.Deleted, stored.Deleted) {
		return
	}
	if ch.expiresAt != stored.expiresAt {
		tx.moveIndexEntry(bucketExpiryIndex, stored.expiryIndexKey(ch.key), ch.expiryIndexKey(ch.key))
	}
	if ch.sizeClass() != stored.sizeClass() {
		tx.moveIndexEntry(bucketSizeIndex, stored.sizeIndexKey(ch.key), ch.sizeIndexKey(ch.key))
	}
	tx.modified = true
	key := ch.key.appendTo(nil)
	tx.setError(tx.bolt.Bucket(bucketChannels).Put(key, ch.encode(key)))
}

func (tx *writeTransaction) moveIndexEntry(bucket, oldKey, newKey []byte) {
	if oldKey != nil {
		tx.setError(tx.bolt.Bucket(bucket).Delete(oldKey))
	}
	if newKey != nil {
		tx.indexEntries = append(tx.indexEntries, indexEntry{bucket: bucket, key: newKey})
	}
}

func (tx *writeTransaction) writeIndexEntries() {
	slices.SortFunc(tx.indexEntries, func(a, b indexEntry) int { return bytes.Compare(a.key, b.key) })
	for _, entry := range tx.indexEntries {
		tx.setError(tx.bolt.Bucket(entry.bucket).Put(entry.key, appendChecksum(entry.key, nil, 0)))
	}
	tx.indexEntries = tx.indexEntries[:0]
}

func putMetaValue(tx *bolt.Tx, key []byte, value uint64) error {
	return tx.Bucket(bucketMeta).Put(key, appendChecksum(key, varcodec.AppendUints(nil, value), 0))
}

// bufferPool reuses the chunk buffers of one commit in the next. bbolt references a
// value until the transaction ends, so get returns a buffer again only after recycle.
type bufferPool struct{ free, used [][]byte }

func (p *bufferPool) get() []byte {
	if len(p.free) == 0 {
		return make([]byte, 0, 256)
	}
	buffer := p.free[len(p.free)-1]
	p.free = slices.Delete(p.free, len(p.free)-1, len(p.free))
	return buffer[:0]
}

func (p *bufferPool) put(buffer []byte) {
	const maxCount, maxCapacity = 64, 4 * maxChunkBytes
	if len(p.free)+len(p.used) < maxCount && cap(buffer) <= maxCapacity {
		p.used = append(p.used, buffer)
	}
}

func (p *bufferPool) recycle() {
	p.free = append(p.free, p.used...)
	p.used = slices.Delete(p.used, 0, len(p.used))
}

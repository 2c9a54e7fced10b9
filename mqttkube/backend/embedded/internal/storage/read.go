package storage

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"iter"
	"sort"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// Metadata returns the metadata of a channel as of the last synced commit. It is
// zero if the channel has never had a message. The caller must not modify Deleted.
func (db *DB) Metadata(key ChannelKey) (metadata ChannelMetadata, err error) {
	err = db.withReadTx(func(tx *transaction) {
		// unsynced is loaded after the transaction began, so it covers any unsynced commit that tx sees.
		if changes := db.unsynced.Load(); changes != nil && (*changes)[key] != nil {
			metadata = (*changes)[key].original
		} else {
			metadata = tx.getMetadata(key)
		}
	})
	return metadata, err
}

// ListQueues returns the sorted names of the queues that have ever had a message.
func (db *DB) ListQueues() (names []string, err error) {
	err = db.withReadTx(func(tx *transaction) {
		cursor := tx.bolt.Bucket(bucketChannels).Cursor()
		for key, _ := cursor.Seek([]byte{kindQueue}); len(key) > 0 && key[0] == kindQueue; key, _ = cursor.Next() {
			names = append(names, parseChannelKey(key).name)
		}
	})
	return names, err
}

// FindSequence returns the first sequence up to lastSequence that was stored at or
// after start, or lastSequence+1 if there is none.
func (db *DB) FindSequence(key ChannelKey, lastSequence uint64, start time.Time) (sequence uint64, err error) {
	err = db.withReadTx(func(tx *transaction) {
		sequence = 1 + uint64(sort.Search(int(lastSequence), func(i int) bool {
			c := tx.findChunk(key, uint64(i)+1)
			return c.Last == 0 || !time.Unix(0, c.time).Before(start)
		}))
	})
	return sequence, err
}

// Read passes the messages in sequences to r until r is full, and returns the sequence
// to continue from. It skips a deleted message only if its whole chunk is deleted. Read
// may see an unsynced commit, so sequences must end at or before a synced sequence.
func (db *DB) Read(key ChannelKey, sequences Range, r *Reader) (next uint64, err error) {
	next = sequences.First
	r.message.Channel = key.name
	err = db.withReadTx(func(tx *transaction) {
		for c := range tx.iterateChunks(key, next) {
			next = tx.skipDeleted(key, next, min(c.First-1, sequences.Last))
			if next <= sequences.Last && tx.err == nil {
				next, tx.err = r.readChunk(c, next, min(c.Last, sequences.Last))
			}
			if next > sequences.Last || r.Full() {
				return
			}
		}
		next = tx.skipDeleted(key, next, sequences.Last)
	})
	return next, err
}

// Reader receives the messages of one or more calls of DB.Read.
type Reader struct {
	// The Reader is full when it has accepted MaxCount messages or copied at least MaxBytes.
	MaxCount, MaxBytes int
	// Accept receives each message, and reports whether it counts toward MaxCount. The
	// pointer is borrowed. Payload and Properties are copies, which Accept may keep.
	Accept func(*backend.Message) bool

	acceptedCount, copiedBytes int
	buffer                     []byte
	message                    backend.Message
}

// Full reports whether r has reached one of its limits.
func (r *Reader) Full() bool { return r.acceptedCount >= r.MaxCount || r.copiedBytes >= r.MaxBytes }

// CopiedBytes returns the number of bytes that r has copied since Reset.
func (r *Reader) CopiedBytes() int { return r.copiedBytes }

// Reset empties r, which then copies into the spare capacity of buffer before it allocates.
// r keeps the strings of the last message, to reuse them in the next.
func (r *Reader) Reset(buffer []byte) {
	r.acceptedCount, r.copiedBytes = 0, 0
	r.message.Payload, r.message.Properties = nil, nil
	r.buffer = buffer
}

// readChunk decodes the messages of c from next to last until r is full, and returns the sequence to continue from.
func (r *Reader) readChunk(c chunk, next, last uint64) (uint64, error) {
	records, err := c.verifyRecords()
	if err != nil {
		return next, err
	}
	r.message.Time = time.Unix(0, c.time)
	records, ok := skipRecords(records, next-c.First)
	for ok && next <= last && !r.Full() {
		// Copy, in one piece, as many records as fill r if it accepts all of them.
		var remaining, record []byte
		remaining, ok = skipRecords(records, min(last-next+1, uint64(r.MaxCount-r.acceptedCount)))
		for copied := r.copyBytes(records[:len(records)-len(remaining)]); ok && len(copied) > 0; next++ {
			record, copied, _ = cutRecord(copied)
			r.message.Sequence = next
			ok = parseRecord(record, &r.message)
			if ok && r.Accept(&r.message) {
				r.acceptedCount++
			}
		}
		records = remaining
	}
	if !ok {
		return next, newDamageError("chunk %q has a malformed message", c.key)
	}
	return next, nil
}

func skipRecords(records []byte, count uint64) (remaining []byte, ok bool) {
	ok = true
	for ; count > 0 && ok; count-- {
		_, records, ok = cutRecord(records)
	}
	return records, ok
}

func (r *Reader) copyBytes(data []byte) []byte {
	r.copiedBytes += len(data)
	if len(data) > cap(r.buffer)-len(r.buffer) {
		return bytes.Clone(data)
	}
	r.buffer = append(r.buffer, data...)
	return r.buffer[len(r.buffer)-len(data):]
}

// transaction decodes the buckets within one bbolt transaction. Its methods keep their first
// error in err and return zero values. A transaction with an error is rolled back.
type transaction struct {
	bolt   *bolt.Tx
	chunks *bolt.Bucket
	err    error
}

// setError keeps err unless it is nil or tx already has an error.
func (tx *transaction) setError(err error) { tx.err = cmp.Or(tx.err, err) }

func (tx *transaction) reportDamage(format string, args ...any) {
	tx.setError(newDamageError(format, args...))
}

func (tx *transaction) getMetadata(channel ChannelKey) ChannelMetadata {
	key := channel.appendTo(nil)
	value := tx.bolt.Bucket(bucketChannels).Get(key)
	if value == nil {
		return ChannelMetadata{}
	}
	metadata, err := parseMetadata(key, value)
	tx.setError(err)
	return metadata
}

func (tx *transaction) getMetaValue(key []byte) uint64 {
	body, ok := verifyChecksum(key, tx.bolt.Bucket(bucketMeta).Get(key))
	r := varcodec.Reader{Remaining: body}
	value := r.ReadUint()
	if !ok || r.Failed {
		tx.reportDamage("the value of %q is missing or fails its checksum", key)
	}
	return value
}

func (tx *transaction) parseIndexEntry(key, value []byte) (channel ChannelKey, sortValue int64) {
	if _, ok := verifyChecksum(key, value); !ok || len(key) <= indexPrefixSize {
		tx.reportDamage("index entry %q fails its checksum", key)
		return ChannelKey{}, 0
	}
	return parseChannelKey(key[indexPrefixSize:]), int64(binary.BigEndian.Uint64(key[1:]))
}

// iterateChunks yields each chunk of channel that ends at or after sequence, until tx has an error.
func (tx *transaction) iterateChunks(channel ChannelKey, sequence uint64) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		startKey, cursor := channel.encodeChunkKey(sequence), tx.chunks.Cursor()
		prefix := startKey[:len(startKey)-8]
		for key, value := cursor.Seek(startKey); bytes.HasPrefix(key, prefix); key, value = cursor.Next() {
			if value == nil {
				if nested := tx.chunks.Bucket(key); nested != nil {
					value = nested.Get(keyNestedChunk)
				}
			}
			c, err := parseChunk(key, value)
			tx.setError(err)
			if tx.err != nil || !yield(c) {
				return
			}
		}
	}
}

// findChunk returns the first chunk that ends at or after sequence, or the zero chunk.
func (tx *transaction) findChunk(channel ChannelKey, sequence uint64) chunk {
	for c := range tx.iterateChunks(channel, sequence) {
		return c
	}
	return chunk{}
}

// skipDeleted returns the sequence after the range from first to last, which has no chunk
// and may be empty. The file is damaged unless the metadata lists the range as deleted.
func (tx *transaction) skipDeleted(channel ChannelKey, first, last uint64) uint64 {
	if first <= last && !tx.getMetadata(channel).Deleted.contains(Range{First: first, Last: last}) {
		tx.reportDamage("messages %d to %d of %v are missing", first, last, channel)
	}
	return max(first, last+1)
}

package storage

import "slices"

// maxExpiredChunks is the number of expired chunks that one commit deletes, so that
// publishers do not wait for the deletion of a large backlog.
const maxExpiredChunks = 1024

// deleteMessages marks sequences as deleted, and deletes the chunks in which no message remains.
func (tx *writeTransaction) deleteMessages(ch *channelChange, sequences RangeSet) {
	ch.Deleted.AddAll(sequences)
	var emptyChunks []chunk
	var lastVisited uint64
	for _, r := range sequences {
		if r.Last <= lastVisited {
			continue
		}
		for c := range tx.iterateChunks(ch.key, max(r.First, lastVisited+1)) {
			lastVisited = c.Last
			if ch.Deleted.contains(c.Range) {
				emptyChunks = append(emptyChunks, c)
			}
			if c.Last >= r.Last {
				break
			}
		}
	}
	if len(emptyChunks) > 0 {
		tx.deleteChunks(ch, emptyChunks)
	}
}

func (tx *writeTransaction) deleteChunks(ch *channelChange, chunks []chunk) {
	for _, c := range chunks {
		ch.Deleted.Add(c.First, c.Last)
		tx.addBytes(ch, -c.size(ch.key))
		if chunkHeaderSize+len(c.body) < nestedBucketThreshold {
			tx.setError(tx.chunks.Delete(c.key))
		} else {
			tx.setError(tx.chunks.DeleteBucket(c.key))
		}
	}
	ch.expiresAt = 0
	if ch.Bytes != 0 {
		ch.expiresAt = tx.findChunk(ch.key, ch.Deleted.FirstGap().First).expiresAt
	}
}

// deleteExpired deletes the store chunks that are older than StoreAge, and the
// chunks at the head of a queue in which every message has expired.
func (tx *writeTransaction) deleteExpired() {
	remaining := maxExpiredChunks
	for kind, cutoff := range map[byte]int64{kindQueue: tx.now, kindStore: tx.now - int64(tx.options.StoreAge)} {
		for remaining > 0 && tx.err == nil {
			key, value := tx.bolt.Bucket(bucketExpiryIndex).Cursor().Seek([]byte{kind})
			if key == nil || key[0] != kind {
				break
			}
			channel, expiresAt := tx.parseIndexEntry(key, value)
			if expiresAt > cutoff {
				break
			}
			tx.deleteOldestChunks(tx.loadChannel(channel), func(c chunk) bool {
				remaining--
				return c.expiresAt <= cutoff && remaining >= -1
			})
		}
	}
	tx.moreExpired = remaining <= 0
}

// enforceStoreBytes evicts chunks until the store is within StoreBytes. It always
// evicts from the largest channel, so that a high-volume channel cannot evict a small one.
func (tx *writeTransaction) enforceStoreBytes() {
	for tx.storeBytes > tx.options.StoreBytes && tx.err == nil {
		// Cursor.Last can loop forever in a bucket that this transaction has emptied.
		cursor := tx.bolt.Bucket(bucketSizeIndex).Cursor()
		if first, _ := cursor.First(); first == nil {
			tx.reportDamage("the store has %d bytes, but its size index is empty", tx.storeBytes)
			return
		}
		channel, sizeClass := tx.parseIndexEntry(cursor.Last())
		ch := tx.loadChannel(channel)
		// Once ch is below sizeClass, another channel may be the largest.
		excessBytes := min(tx.storeBytes-tx.options.StoreBytes, ch.Bytes-sizeClass+1)
		tx.deleteOldestChunks(ch, func(c chunk) bool {
			overLimit := excessBytes > 0
			excessBytes -= c.size(channel)
			return overLimit
		})
	}
}

// deleteOldestChunks deletes the oldest chunks of ch while shouldDelete returns true. It runs
// after writeChanges. An index selected ch, so shouldDelete must accept the first chunk.
func (tx *writeTransaction) deleteOldestChunks(ch *channelChange, shouldDelete func(chunk) bool) {
	var chunks []chunk
	for c := range tx.iterateChunks(ch.key, ch.Deleted.FirstGap().First) {
		if !shouldDelete(c) {
			break
		}
		chunks = append(chunks, c)
	}
	if len(chunks) == 0 {
		tx.reportDamage("an index entry does not match the chunks of %v", ch.key)
		return
	}
	stored := ch.ChannelMetadata
	ch.Deleted = slices.Clone(stored.Deleted)
	tx.deleteChunks(ch, chunks)
	tx.writeMetadata(ch, &stored)
	tx.writeIndexEntries()
}

package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
)

const (
	// maxVerifyBytes is the size up to which verifyFile checks a whole file. A larger one is
	// checked in the background by an integrityCheck, so that a backlog does not delay startup.
	maxVerifyBytes = 32 << 20
	// How long Open and the first commit wait for an integrityCheck.
	openCheckTimeout  = 100 * time.Millisecond
	writeCheckTimeout = 5 * time.Second
)

// verifyResult tells whether a file has a free list, and whether verifyFile checked all of it.
type verifyResult struct{ hasFreeList, complete bool }

// verifyFile checks a data file without writing to it.
func verifyFile(path string) (result verifyResult, err error) {
	file, err := os.Open(path)
	if err != nil {
		return result, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil {
		return result, err
	} else if info.Size() < 4*pageSize {
		return result, newDamageError("it is truncated to %d bytes", info.Size())
	}
	boltDB, err := openBolt(path, bolt.Options{ReadOnly: true})
	if _, isSystemError := errors.AsType[syscall.Errno](err); isSystemError || errors.Is(err, ErrInUse) {
		return result, err
	} else if err != nil {
		return result, newDamageError("%v", err)
	}
	defer boltDB.Close()
	info, err := file.Stat() // again, because the size cannot change now that the file is locked
	if err != nil {
		return result, err
	}

	checker := newPageChecker(file, info.Size())
	result = verifyResult{hasFreeList: checker.freeListPage != noFreeList, complete: len(checker.visited) <= maxVerifyBytes/pageSize}
	if err := checker.checkPages(result.complete); err != nil {
		return result, err
	}
	return result, withTransaction(boltDB, false, func(tx *transaction) {
		tx.checkFormat()
		if result.complete && tx.err == nil {
			tx.checkChannels()
		}
	})
}

func (tx *transaction) checkFormat() {
	if tx.bolt.Bucket(bucketMeta) == nil {
		tx.reportDamage("it has no format version")
		return
	}
	if version := tx.getMetaValue(keyVersion); version != formatVersion {
		tx.setError(fmt.Errorf("%w: it has format %d, and this release reads format %d", ErrVersion, version, formatVersion))
	}
	for _, name := range allBuckets {
		if tx.bolt.Bucket(name) == nil {
			tx.reportDamage("it has no bucket %q", name)
		}
	}
	tx.getMetaValue(keyStoreBytes) // verifies its checksum
}

// checkChannels verifies every checksum, and that the metadata, chunks and indexes are consistent.
func (tx *transaction) checkChannels() {
	var storeBytes int64
	var expectedKeyCount, keyCount int
	cursor := tx.bolt.Bucket(bucketChannels).Cursor()
	for key, value := cursor.First(); key != nil && tx.err == nil; key, value = cursor.Next() {
		metadata, err := parseMetadata(key, value)
		tx.setError(err)
		channel := parseChannelKey(key)
		if channel.IsStore() {
			storeBytes += metadata.Bytes
		}
		expectedKeyCount += tx.checkChannel(channel, metadata)
	}
	for _, bucket := range [...][]byte{bucketChunks, bucketExpiryIndex, bucketSizeIndex} {
		cursor := tx.bolt.Bucket(bucket).Cursor()
		for key, _ := cursor.First(); key != nil; key, _ = cursor.Next() {
			keyCount++
		}
	}
	if keyCount != expectedKeyCount || int64(tx.getMetaValue(keyStoreBytes)) != storeBytes {
		tx.reportDamage("the metadata of a channel is missing")
	}
}

// checkChannel verifies the chunks and index entries of a channel, and returns their number.
func (tx *transaction) checkChannel(channel ChannelKey, metadata ChannelMetadata) (keyCount int) {
	checkIndexEntry := func(bucket, key []byte) {
		if key != nil {
			tx.parseIndexEntry(key, tx.bolt.Bucket(bucket).Get(key))
			keyCount++
		}
	}
	checkIndexEntry(bucketExpiryIndex, metadata.expiryIndexKey(channel))
	checkIndexEntry(bucketSizeIndex, metadata.sizeIndexKey(channel))
	var chunkBytes int64
	for c := range tx.iterateChunks(channel, 0) {
		keyCount++
		chunkBytes += c.size(channel)
		_, err := c.verifyRecords()
		tx.setError(err)
	}
	if chunkBytes != metadata.Bytes {
		tx.reportDamage("%v has %d bytes of messages, expected %d", channel, chunkBytes, metadata.Bytes)
	}
	return keyCount
}

// integrityCheck verifies, in the background, every page and checksum of a file as it was
// at Open. It bypasses the memory mapping, so that the backlog does not become resident.
type integrityCheck struct {
	file          *os.File // closing it cancels the check
	done          chan struct{}
	writesAllowed <-chan struct{} // closed with done, or after writeCheckTimeout
}

// startIntegrityCheck returns a fault that is found within openCheckTimeout. A later one stops db.
func (db *DB) startIntegrityCheck() error {
	file, err := os.Open(db.bolt.Path())
	if err != nil {
		return err
	}
	info, err := file.Stat()
	var snapshot *bolt.Tx // prevents the reuse of the pages that are being checked
	if err == nil {
		snapshot, err = db.bolt.Begin(false)
	}
	if err != nil {
		return errors.Join(err, file.Close())
	}
	writeDelay, allowWrites := context.WithTimeout(context.Background(), writeCheckTimeout)
	db.check = &integrityCheck{file: file, done: make(chan struct{}), writesAllowed: writeDelay.Done()}
	checker := newPageChecker(file, info.Size())
	checker.verifyChecksums = true
	go func() {
		defer close(db.check.done)
		defer allowWrites()
		defer file.Close()
		defer func() { _ = snapshot.Rollback() }() // fails only if called twice
		if err := checker.checkPages(true); err != nil && !errors.Is(err, os.ErrClosed) {
			_ = db.recordFault(err)
		}
	}()
	select {
	case <-db.check.done:
	case <-time.After(openCheckTimeout):
	}
	return db.Err()
}

// hasValidChecksums verifies the value that is stored under key in the named bucket.
func hasValidChecksums(bucket, key, value []byte) bool {
	if bytes.Equal(key, keyNestedChunk) {
		key = bucket
	} else if !bytes.Equal(bucket, bucketChunks) {
		_, ok := verifyChecksum(key, value)
		return ok
	}
	c, err := parseChunk(key, value)
	if err == nil {
		_, err = c.verifyRecords()
	}
	return err == nil
}

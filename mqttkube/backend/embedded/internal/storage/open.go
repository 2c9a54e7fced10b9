package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"os"
	"path/filepath"
	"runtime"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

const (
	// lockTimeout is long enough for an exiting process to release the file lock.
	lockTimeout = 250 * time.Millisecond
	pageSize    = 4096
)

// Open opens the data file in directory, and creates both if they do not exist.
// It does not modify a file for which it returns ErrInUse, ErrDamaged or ErrVersion.
func Open(directory string, options Options) (*DB, error) {
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return nil, err
	}
	path := filepath.Join(directory, "bus.db")
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = createFile(path)
	}
	if err != nil {
		return nil, err
	}
	verified, err := verifyFile(path)
	if err != nil {
		return nil, err
	}
	var boltOptions bolt.Options
	if runtime.GOOS != "windows" { // Windows would grow the file to the size of the mapping
		// With spare address space, a commit that grows the file need not wait for a backup to end.
		boltOptions.InitialMmapSize = 1 << (bits.UintSize/2 + 1)
	}
	boltDB, err := openBolt(path, boltOptions)
	if err != nil {
		return nil, err
	}
	db := newDB(boltDB, options)
	if !verified.complete {
		if err := db.startIntegrityCheck(); err != nil {
			return nil, errors.Join(err, db.Close())
		}
	}
	db.freeListMissing = !verified.hasFreeList
	db.reservePath = filepath.Join(directory, "reserve")
	db.fillReserve()
	return db, nil
}

// OpenInMemory returns an empty DB that is never synced, and is deleted by Close.
func OpenInMemory(options Options) (*DB, error) {
	boltDB, err := openBolt("", bolt.Options{NoSync: true, OpenFile: createMemoryFile})
	if err != nil {
		return nil, err
	}
	if err := boltDB.Update(createBuckets); err != nil {
		return nil, errors.Join(err, boltDB.Close())
	}
	return newDB(boltDB, options), nil
}

func openBolt(path string, options bolt.Options) (boltDB *bolt.DB, err error) {
	options.Timeout = lockTimeout
	options.PageSize = pageSize
	options.FreelistType = bolt.FreelistMapType
	options.NoFreelistSync = true
	err = recoverPanic(func() error {
		boltDB, err = bolt.Open(path, 0o600, &options)
		return err
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("%w: stop it, or use another directory", ErrInUse)
	}
	return boltDB, err
}

// createFile writes a temporary file and renames it to path, so that a crash cannot leave a partial file.
func createFile(path string) error {
	temporaryPath := path + ".new"
	boltDB, err := openBolt(temporaryPath, bolt.Options{})
	if errors.Is(err, ErrInUse) {
		return err
	}
	defer os.Remove(temporaryPath)
	if err != nil {
		return err
	}
	boltDB.NoFreelistSync = false
	_, statErr := os.Stat(path) // nil if another process has created the file meanwhile
	if err := errors.Join(boltDB.Update(createBuckets), boltDB.Close()); err != nil || statErr == nil {
		return err
	}
	if err := os.Rename(temporaryPath, path); err != nil {
		return err
	}
	directory := filepath.Dir(path)
	return errors.Join(syncDirectory(directory), syncDirectory(filepath.Join(directory, "..")))
}

func createBuckets(tx *bolt.Tx) error {
	for _, name := range allBuckets {
		if _, err := tx.CreateBucketIfNotExists(name); err != nil {
			return err
		}
	}
	return errors.Join(putMetaValue(tx, keyVersion, formatVersion), putMetaValue(tx, keyStoreBytes, 0))
}

// syncDirectory makes the entries of a directory durable, if the operating system supports and permits it.
func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err == nil {
		defer directory.Close()
		err = directory.Sync()
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
